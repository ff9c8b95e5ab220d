"""One step: batch, teacher, student, loss, backward. It can be run again on another route."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import xxhash
from torch import Tensor

from tt_ext.compat.pytorch import multiply_
from tt_ext.data.batch import Batch, in_parts, supervised_count
from tt_ext.data.loader import Microbatches
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.guard.diagnosis import HUGE_WEIGHT, Symptoms
from tt_ext.guard.gradients import local_gradients, squared_norm
from tt_ext.guard.health import StepMetrics
from tt_ext.guard.injection import Injector
from tt_ext.guard.tracing import FirstBadModule, Tracer, earliest
from tt_ext.losses.components import Objectives
from tt_ext.losses.objective import LossOutput, LossWeights
from tt_ext.models.torchtune.loading import is_finite
from tt_ext.training.setup import Pair
from tt_ext.utils.execution_mode import ExecutionMode

# Longer rows make a CPU no faster, so there a micro-batch's documents go through in parts, in less memory.
_CPU_ROW = 1024


@dataclass(frozen=True)
class Engine:
    """The parts that every step and every validation uses."""

    pair: Pair
    objectives: Objectives
    world: World
    seed: int
    injector: Injector
    after_batch: Callable[[], None] = lambda: None

    def terms(self, batch: Batch, mode: ExecutionMode, weights: LossWeights) -> LossOutput:
        teacher = self.pair.teacher.readout(batch, mode)
        student = self.pair.student.readout(batch, mode)
        objective = self.objectives.fast if mode.fused_loss else self.objectives.safe
        return objective(student, teacher, batch.targets, weights)


class TrainingStep:
    def __init__(
        self,
        engine: Engine,
        number: int,
        microbatches_by_rank: dict[int, Microbatches],
        tokens: int,
        labelled: bool,
    ) -> None:
        """`shares` is by rank: this rank's own, or in a replay everyone's. `tokens` counts all ranks.

        The student's own samples are not `labelled`: they have no right answer, so no class loss.
        """
        self.engine, self.number, self.microbatches_by_rank, self.tokens = (
            engine,
            number,
            microbatches_by_rank,
            tokens,
        )
        ratio = engine.pair.config.kd_ratio
        self._mix, self.labelled = ((1 - ratio) * labelled, ratio), labelled
        self._tracer: Tracer | None = None

    def attempt(self, mode: ExecutionMode, loss_scale: float = 1.0) -> StepMetrics:
        world, student = self.engine.world, self.engine.pair.student
        self.accumulate(mode, loss_scale)
        gradients = local_gradients(student.trained().values())
        if loss_scale != 1 and gradients:
            multiply_(gradients, 1 / loss_scale)
        # The step's one host sync, and its one collective beside FSDP's.
        totals = world.sum(torch.cat([self._sums, squared_norm(gradients, world.device)]))
        class_sum, kd_sum, squares = totals.tolist()
        class_loss, kd_loss = class_sum / self.tokens if self.labelled else 0.0, kd_sum / self.tokens
        loss = self._mix[0] * class_loss + self._mix[1] * kd_loss
        return StepMetrics(loss, class_loss, kd_loss, math.sqrt(squares), self.tokens)

    def accumulate(self, mode: ExecutionMode, loss_scale: float = 1.0) -> None:
        """Forward and backward over every micro-batch. It reads no value, so it runs on fake tensors too."""
        engine, world, student = self.engine, self.engine.world, self.engine.pair.student
        student.backbone.zero_grad()
        # Times the ranks, because FSDP averages their gradients.
        scale = loss_scale * world.size / self.tokens
        self._sums = torch.zeros(2, dtype=torch.float64, device=world.device)
        for batch, is_last in self._batches():
            student.reduce_gradients(now=is_last)
            terms = engine.terms(batch, mode, (scale * self._mix[0], scale * self._mix[1]))
            terms.loss.backward()
            self._sums += terms.sums
            engine.after_batch()
        engine.injector.after_backward(self.number, list(self.microbatches_by_rank))

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        engine = self.engine
        for rank, microbatches in self.microbatches_by_rank.items():
            # Dropout follows from this alone, so a rerun, a resume and a replay need no saved random state.
            torch.manual_seed(seed_of(engine.seed, self.number, rank))
            if engine.pair.gpu is None and engine.world.mesh is None:
                microbatches = [part for documents in microbatches for part in in_parts(documents, _CPU_ROW)]
            for index, documents in enumerate(microbatches, 1):
                batch = Batch.of(documents, engine.world.device)
                engine.injector.before_batch(self.number, rank, batch)
                if self._tracer is not None:
                    self._tracer.batch, self._tracer.rank = batch, rank
                yield batch, index == len(microbatches)

    def symptoms(self) -> Symptoms:
        trained = self.engine.pair.student.trained()
        gradients = {name: shards.local(p.grad) for name, p in trained.items() if p.grad is not None}
        bad = [name for name, rows in gradients.items() if not is_finite(rows)]
        largest = max(
            ((largest_magnitude(rows), name) for name, rows in gradients.items() if name not in bad),
            default=(0, None),
        )
        huge = [name for name, p in trained.items() if not largest_magnitude(shards.local(p)) < HUGE_WEIGHT]
        ranks = self.engine.world.gather((not is_finite(self._sums), bad, largest, huge))
        return Symptoms(
            ranks_with_bad_loss=[rank for rank, found in enumerate(ranks) if found[0]],
            bad_gradients=_first_few([found[1] for found in ranks]),
            ranks_with_bad_gradient=[rank for rank, found in enumerate(ranks) if found[1]],
            largest_gradient=max((found[2] for found in ranks), key=lambda pair: pair[0])[1],
            huge_weights=_first_few([found[3] for found in ranks]),
        )

    def locate(self, mode: ExecutionMode) -> FirstBadModule | None:
        engine = self.engine
        self._tracer = tracer = Tracer()
        with tracer.watching({name: model.decoder for name, model in engine.pair.models.items()}):
            self.attempt(replace(mode, compile=False))  # Hooks do not run inside a compiled layer.
        self._tracer = None
        return earliest(engine.world.gather(tracer.first))


def count_tokens(microbatches: Microbatches) -> int:
    return sum(supervised_count(documents) for documents in microbatches)


def seed_of(seed: int, step: int, rank: int) -> int:
    return xxhash.xxh32_intdigest(f"{seed} {step} {rank}".encode())


def largest_magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _first_few(lists: Sequence[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))[:8]

"""One training step. For each micro-batch: the teacher, the student, the loss, and the backward pass.

`Trainer._train_step` (trainer.py) takes the micro-batches from the `StepPrefetcher`, and passes the step
to `Guard.run`, which calls `forward_backward`. If the step is healthy, optimizer.py applies its gradients.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import xxhash
from torch import Tensor

from tt_ext.data.batch import Batch, in_parts, supervised_count
from tt_ext.data.loader import Microbatches
from tt_ext.guard.health import StepMetrics, local_gradients, squared_norm
from tt_ext.losses.objective import (
    LossOutput,
    LossWeights,
    Segment,
    mean_terms,
    weighted_sum,
)
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.torch_internals import multiply_
from tt_ext.training.run import Run

# On a CPU, micro-batches are split into parts of about this many tokens: it saves memory and costs no speed.
CPU_TOKENS = 1024


def compute_loss(
    run: Run, batch: Batch, mode: ExecutionMode, weights: LossWeights, on_samples: bool = False
) -> LossOutput:
    """The forward passes and the loss of one micro-batch, for training and validation alike."""
    return _student_loss(run, batch, run.teachers.segments(batch, mode), mode, weights, on_samples)


def _student_loss(
    run: Run,
    batch: Batch,
    segments: list[Segment],
    mode: ExecutionMode,
    weights: LossWeights,
    on_samples: bool,
) -> LossOutput:
    student = forward(run.student, batch, mode)
    objectives = (run.on_policy_objectives if on_samples else None) or run.objectives
    objective = objectives.fast if mode.fused_loss else objectives.safe
    return objective(
        student, list(_with_end_tokens(run, batch, segments, on_samples)), batch.targets, weights
    )


def _with_end_tokens(run: Run, batch: Batch, segments: list[Segment], on_samples: bool) -> Iterator[Segment]:
    for segment, name in zip(segments, sorted(run.teachers), strict=True):
        teacher, output = run.teachers[name], segment.output
        if on_samples:
            output = teacher.end_tokens.on_samples(output, teacher.config.temperature)
        elif run.config.kd_ratio > 0.5:  # Otherwise the class loss keeps the end of a turn likely enough.
            targets = batch.targets[segment.tokens]
            output = teacher.end_tokens.on_answers(output, targets, teacher.config.temperature)
        yield replace(segment, output=output)


def host_batches(run: Run, microbatches: Microbatches) -> list[Batch]:
    """One rank's batches for a step, in host memory. It draws no random number, so any thread may call it."""
    # A router loss is not a sum over tokens, so it would change if the micro-batch were split.
    if run.gpu is None and run.world.mesh is None and run.student.spec.router_loss_coef is None:
        microbatches = [part for documents in microbatches for part in in_parts(documents, CPU_TOKENS)]
    hidden_size = max(model.spec.hidden_size for model in run.models.values())
    return [Batch.on_host(documents, run.world.device, hidden_size) for documents in microbatches]


class TrainingStep:
    """Computes a step's gradients. The guard may rerun it before the trainer applies them."""

    def __init__(
        self, run: Run, number: int, by_rank: dict[int, Microbatches], tokens: int, has_labels: bool
    ) -> None:
        """
        Args:
            number: the step, from 1.
            by_rank: this rank's micro-batches, or in a replay those of all ranks.
            tokens: the supervised tokens on all ranks, by which each loss term is divided.
            has_labels: False for the student's own samples, which have no right answer and so no class loss.
        """
        self.run, self.number, self.by_rank = run, number, by_rank
        self.tokens, self.has_labels = tokens, has_labels
        self.has_own_objective = not has_labels and run.config.on_policy.has_own_objective
        self.hooks = list(run.hooks)
        ratio, router_coef = run.config.kd_ratio, run.student.spec.router_loss_coef
        # The loss is the sum of these terms' means, each times its weight.
        self.weights = {"class_loss": 1 - ratio if has_labels else 0.0, "kd_loss": ratio}
        self.weights |= {} if router_coef is None else {"router_loss": router_coef}
        self.local_terms: dict[str, Tensor] = {}  # each term's sum over this rank's tokens
        # By rank. The trainer puts here those that were prefetched, and the first pass builds any others.
        self.host_batches: dict[int, list[Batch]] = {}
        self.local_flops = 0  # of one pass on this rank
        self.flops = 0.0  # of one pass on all ranks, set by `forward_backward`

    def forward_backward(self, mode: ExecutionMode, loss_scale: float = 1.0) -> StepMetrics:
        """Overwrites the student's gradients. With fp16's `loss_scale`, they are unscaled on return."""
        world = self.run.world
        self.accumulate_gradients(mode, loss_scale)
        gradients = local_gradients(self.run.student.trainable().values())
        if loss_scale != 1 and gradients:
            multiply_(gradients, 1 / loss_scale)
        local_squares = squared_norm(gradients, world.device)[0]
        local = [*self.local_terms.values(), local_squares, torch.full_like(local_squares, self.local_flops)]
        # One all-reduce and one host sync give every rank the same losses and gradient norm.
        *sums, squares, self.flops = world.sum(torch.stack(local)).tolist()
        if (sharding := self.run.sharding) is not None:
            squares /= sharding.replicas  # Under HSDP, each replica has added the same gradient.
        means = mean_terms(dict(zip(self.local_terms, sums, strict=True)), self.tokens)
        means |= {} if self.has_labels else {"class_loss": 0.0}
        return StepMetrics(weighted_sum(self.weights, means), means, math.sqrt(squares), self.tokens)

    def accumulate_gradients(self, mode: ExecutionMode, loss_scale: float = 1.0) -> None:
        """Runs each micro-batch forward and backward, with no host sync: the planner uses fake tensors."""
        with self.run.student.running():
            self._accumulate_gradients(mode, loss_scale)

    def _accumulate_gradients(self, mode: ExecutionMode, loss_scale: float) -> None:
        run, student = self.run, self.run.student
        student.module.zero_grad()
        # Multiplied by the number of ranks, because FSDP averages their gradients.
        scale = loss_scale * run.world.size / self.tokens
        weights = {name: scale * weight for name, weight in self.weights.items()}
        self.local_terms, self.local_flops = {}, 0
        for batch, is_last in self._batches():
            student.set_gradient_sync(is_last)
            segments = run.teachers.segments(batch, mode)
            self.local_flops += sum(segment.flops for segment in segments)
            self.local_flops += student.spec.flops.of_batch(
                batch.tokens.shape[1], len(batch.targets), batch.lengths
            )
            loss, terms = _student_loss(
                run,
                batch,
                segments,
                mode,
                LossWeights(weights["class_loss"], weights["kd_loss"]),
                not self.has_labels,
            )
            del segments  # The backward pass does not need them.
            for name, term in _terms_of_the_model(student, len(batch.targets), loss).items():
                loss, terms = loss + weights[name] * term, terms | {name: term.detach().double()}
            loss.backward()
            self.local_terms = {name: self.local_terms.get(name, 0) + x for name, x in terms.items()}
            for hook in self.hooks:
                hook.after_batch()
        student.finish_gradients()
        for hook in self.hooks:
            hook.after_backward(self.number, list(self.by_rank))

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """Each micro-batch on the device, and whether it is its rank's last."""
        run = self.run
        for rank, microbatches in self.by_rank.items():
            # Dropout depends on this seed alone, so a rerun, a resume and a replay need no saved RNG state.
            torch.manual_seed(seed_of(run.seed, self.number, rank))
            if rank not in self.host_batches:
                self.host_batches[rank] = host_batches(run, microbatches)
            batches = self.host_batches[rank]
            for index, on_host in enumerate(batches, 1):
                batch = on_host.to(run.world.device)
                for hook in self.hooks:
                    hook.before_batch(self.number, rank, batch)
                yield batch, index == len(batches)


def _terms_of_the_model(student: CausalLM, tokens: int, loss: Tensor) -> dict[str, Tensor]:
    """From its last forward pass, and not from its logits. Each counts once for every supervised token."""
    if student.spec.router_loss_coef is None:
        return {}
    router_loss = student.take_router_loss()
    return {"router_loss": loss.new_zeros(()) if router_loss is None else tokens * router_loss}


def count_tokens(microbatches: Microbatches) -> int:
    return sum(supervised_count(documents) for documents in microbatches)


def seed_of(seed: int, step: int, rank: int) -> int:
    return xxhash.xxh32_intdigest(f"{seed} {step} {rank}".encode())

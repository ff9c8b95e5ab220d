"""The recipe's own step, on fake tensors, at the largest batch that the config allows."""

import dataclasses
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.scores import PLAIN, ScoreOptions
from tt_ext.attention.sdpa import causal_attention
from tt_ext.commands.plan.hardware import Hardware
from tt_ext.commands.plan.known_models import with_known_shapes
from tt_ext.compat.fake_run import Meter, fake_mesh, metered_fakes
from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import DEFAULT_MAX_SEQ_LEN
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import Document, document
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.generation.local import gather_and_find_cache_shapes
from tt_ext.generation.slot_cache import KVCache, Prefill, PrefillAttention
from tt_ext.losses import closed_form
from tt_ext.losses.components import Objectives
from tt_ext.losses.fused import GPU_CHUNK_SIZE, FusedObjective
from tt_ext.losses.objective import HiddenStates, LossOutput, LossWeights, Objective, TeacherOutput
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.teacher.alignment.planning import AlignedStandIn
from tt_ext.teacher.alignment.views import unwrapped
from tt_ext.teacher.cache.cached_teacher import with_head
from tt_ext.teacher.interface import NoPrefetch
from tt_ext.teacher.served.served_teacher import served_teacher_in
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.preflight.purposes import PLANNING, Recorded
from tt_ext.training.setup import Run, build_run
from tt_ext.training.step import TrainingStep, count_tokens
from tt_ext.utils.execution_mode import ExecutionMode, safe_mode
from tt_ext.utils.logging import captured_logs

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes. Activations and the loss peak at different times, so `parts` can sum to more than `peak`."""

    parts: dict[str, int]
    peak: int
    tokens: int  # per step, over all ranks
    operations: int  # FLOPs of matrix multiplications per step, over all ranks
    frozen_weights: str  # "replicate" or "shard", as simulated
    fsdp_shard_size: int


def max_seq_len(config: Config) -> int:
    has_default = config.tokenizer["_component_"].startswith("tt_ext.")
    length = config.tokenizer.get("max_seq_len", DEFAULT_MAX_SEQ_LEN if has_default else None)
    if length is None:
        raise UserError(
            "Without tokenizer.max_seq_len, memory depends on the longest row. Set it to get a plan."
        )
    return length


def simulate(config: Config, hardware: Hardware) -> Footprint:
    """With the first of `_layouts` that fits, or else the last."""
    for layout in _layouts(config, hardware):
        footprint = _simulate(layout, hardware)
        if footprint.peak <= hardware.budget:
            break
    return footprint


def _layouts(config: Config, hardware: Hardware) -> Iterator[Config]:
    """What `frozen_weights` and `fsdp_shard_size` leave open, from the least communication to the least memory."""
    ranks, per_node = hardware.ranks, hardware.ranks_per_node
    if ranks == 1 or hardware.gpu is None:
        yield config  # A run on the CPU does not ask the planner.
        return
    placements = [config.frozen_weights]
    if config.frozen_weights == "auto":
        placements = ["shard"] if config.fsdp_cpu_offload else ["replicate", "shard"]
    shard_sizes = [per_node, ranks] if per_node < ranks and ranks % per_node == 0 else [ranks]
    for placement in placements:
        for shard_size in [config.fsdp_shard_size] if config.fsdp_shard_size else shard_sizes:
            yield dataclasses.replace(config, frozen_weights=placement, fsdp_shard_size=shard_size)


def _simulate(config: Config, hardware: Hardware) -> Footprint:
    with (
        tempfile.TemporaryDirectory() as scratch,
        captured_logs(),
        warnings.catch_warnings(action="ignore"),
        fake_mesh(hardware.ranks) as mesh,
    ):
        eager = dataclasses.replace(config, compile=False, seed=0, optimizer=_optimizer(config, hardware))
        tokens = config.model.get("train_tokens")
        recorded = Recorded(
            train_token_ids=list(range(len(tokens)))
            if isinstance(tokens, list) and config.model.get("lora_rank")
            else []
        )
        world = World(_CPU, size=hardware.ranks, mesh=mesh)
        run = build_run(with_known_shapes(eager, Path(scratch)), world, PLANNING, recorded, gpu=hardware.gpu)
        try:
            with (
                metered_fakes() as meter,
                mock.patch.object(F, "grouped_mm", _as_one_expert),
                mock.patch.object(torch, "bincount", _count_for_each_expert),
            ):
                return _measure(_with_stand_ins(run, meter), meter)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UserError(
                f"The planner cannot size these models: one of them chooses what to compute from its tensors' "
                f"values ({error.func}), and the planner's tensors have none. Try a run with max_steps=2 instead."
            ) from error


def _as_one_expert(tokens: Tensor, experts: Tensor, offs: Tensor) -> Tensor:
    """The memory and FLOPs of `grouped_mm`, which do not depend on the routing. Its fake kernel takes no fp32."""
    return tokens @ experts[0]


def _count_for_each_expert(chosen: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The shape of `bincount` in the router loss of older transformers, where no value reaches `minlength`."""
    return (chosen if weights is None else weights).new_zeros(minlength)


def _with_stand_ins(run: Run, meter: Meter) -> Run:
    """Replaces what cannot run on fake CPU tensors by parts that take the same memory."""
    fast, safe = map(as_on_gpu, run.objectives) if run.gpu else run.objectives
    if run.gpu:
        for model in run.models.values():
            model.attention = _AsOneKernel
    is_fetched = run.config.teacher_cache or served_teacher_in(run.teacher)
    teacher = _CacheStandIn(run) if is_fetched else run.teacher
    if run.config.teacher_alignment and run.config.has_teacher:
        teacher = AlignedStandIn(unwrapped(teacher), run.student.spec.vocab_size)
    return dataclasses.replace(run, teacher=teacher, objectives=Objectives(_MeteredLoss(fast, meter), safe))


def _measure(run: Run, meter: Meter) -> Footprint:
    config, loss, parts = run.config, run.objectives.fast, dict[str, int]()
    assert isinstance(loss, _MeteredLoss)
    run.student.allocate()
    parts["student"] = meter.allocated
    if run.teacher.model is None:
        run.teacher.load(run.load_options("teacher"))
    else:
        run.teacher.model.allocate()
    parts["teacher"] = meter.allocated - parts["student"]
    optimizer = ScheduledOptimizer(config, run.student.trainable().values(), total_steps=2)
    for parameter in optimizer.parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.update(0.0)  # Allocates the optimizer's state, which every step after the first has.
    parts["optimizer"] = meter.allocated - sum(parts.values())
    optimizer.advance()
    # Saving a checkpoint copies the trained weights and the optimizer's state to the host's memory.
    trained_bytes = sum(shards.local(parameter).nbytes for parameter in optimizer.parameters)
    saved_bytes = trained_bytes + meter.allocated - parts["student"] - parts["teacher"]
    peak_of_saving = meter.allocated + saved_bytes if run.gpu is None else 0

    length, accumulation = max_seq_len(config), config.gradient_accumulation_steps
    # Two are enough: later micro-batches need no more memory than the second.
    microbatches = [_documents([length] * config.batch_size)] * min(2, accumulation)
    before = meter.operations
    TrainingStep(run, 1, {0: microbatches}, count_tokens(microbatches), has_labels=True).accumulate_gradients(
        run.mode
    )
    operations = (meter.operations - before) // len(microbatches) * accumulation * run.world.size
    optimizer.update(0.0)
    optimizer.advance()
    if config.on_policy.fraction:
        _start_sampling(run, length)
    outside = max(loss.peak_outside, meter.take_peak())
    parts |= {"activations": max(0, outside - sum(parts.values())), "loss": loss.own}
    peak = max(outside, loss.peak, peak_of_saving)
    parts["extra for the guard's safe path"] = extra = max(
        0, _safe_path_peak(run, meter, microbatches) - peak
    )
    tokens = length * config.batch_size * accumulation * run.world.size
    sharding = run.sharding
    frozen_weights = "replicate" if sharding is None or sharding.replicates_frozen else "shard"
    return Footprint(
        parts, peak + extra, tokens, operations, frozen_weights, sharding.shard_size if sharding else 1
    )


def _safe_path_peak(run: Run, meter: Meter, microbatches: list[list[Document]]) -> int:
    """The peak of the guard's retry of a bad step, or 0 where the retry needs less than the step itself."""
    guard = run.config.guard
    # The retry checkpoints activations and uses smaller loss chunks, so only fp32 can make it need more.
    if not guard.enabled or run.mode.precision != "fp16":
        return 0
    first, student = microbatches[:1], run.student
    TrainingStep(run, 1, {0: first}, count_tokens(first), has_labels=True).accumulate_gradients(
        safe_mode(run.mode)
    )
    # Later micro-batches also hold the accumulated gradients, which for adapters are not sharded yet.
    gradients = sum(
        4 * (p if student.spec.has_adapters else shards.local(p)).numel()
        for p in student.trainable().values()
    )
    return meter.take_peak() + (gradients if len(microbatches) > 1 else 0)


def _optimizer(config: Config, hardware: Hardware) -> dict[str, Any]:
    """On a GPU, torch's optimizers default to `foreach`, which takes more memory."""
    block = config.optimizer
    uses_default = "foreach" in components.parameters("optimizer", block) and not block.keys() & {
        "foreach",
        "fused",
    }
    return block | {"foreach": True} if hardware.gpu and uses_default else block


def _documents(lengths: list[int]) -> list[Document]:
    """Worst-case documents: they share no prefix, and all of their tokens are supervised."""
    return [document(np.full(length, number), np.ones(length)) for number, length in enumerate(lengths)]


def _start_sampling(run: Run, length: int) -> None:
    """Prefills the longest prompt into a KV cache for a full batch. Weights are merged only if memory is left."""
    student, batch_size = run.student, run.config.on_policy.batch_size
    mode = dataclasses.replace(run.mode, compile=False)
    with student.evaluating(), student.gathered():
        if student.spec.can_pack:
            batch = Batch.of(_documents([length]), _CPU)
            cache = KVCache(gather_and_find_cache_shapes(student, mode, _CPU), batch_size, length, _CPU)
            attention: PackedAttention = PrefillAttention(cache, [Prefill(0, batch.documents[0].tokens)])
        else:  # It has no KV cache, and runs the whole sequences again for each new token.
            batch = Batch.of(_documents([length] * batch_size), _CPU)
            attention = PackedAttention(batch.lengths)
        last_only = dataclasses.replace(batch, loss_indices=batch.loss_indices[:1])
        student.hidden_states(last_only, attention, mode)


def as_on_gpu(objective: Objective) -> Objective:
    """Gives the loss its GPU chunk size and code path, although the fake tensors are on the CPU."""
    if not isinstance(objective, FusedObjective):
        return objective
    is_blocked = objective.chunk_loss is closed_form.by_blocks
    chunk_loss = closed_form.loss_and_gradient if is_blocked else objective.chunk_loss
    return dataclasses.replace(
        objective, chunk_size=objective.chunk_size or GPU_CHUNK_SIZE, chunk_loss=chunk_loss
    )


class _MeteredLoss:
    def __init__(self, objective: Objective, meter: Meter) -> None:
        self.objective, self.meter = objective, meter
        self.own = self.peak = self.peak_outside = 0

    def __call__(
        self, student: HiddenStates, teacher: TeacherOutput, targets: Tensor, weights: LossWeights
    ) -> LossOutput:
        self.peak_outside, allocated = max(self.peak_outside, self.meter.take_peak()), self.meter.allocated
        output = self.objective(student, teacher, targets, weights)
        peak = self.meter.take_peak()
        self.own, self.peak = max(self.own, peak - allocated), max(self.peak, peak)
        return output


class _AsOneKernel(PackedAttention):
    """Keeps for the backward pass what flex and varlen do: q, k, v and the output.

    Flex applies a window, a soft cap and sinks inside its kernel, so they take no memory.
    """

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        return causal_attention(q.to(v.dtype), k.to(v.dtype), v, 0.0, None)


class _CacheStandIn(NoPrefetch):
    """A teacher cache that need not exist yet: the head, and a hidden state for each supervised token."""

    model: CausalLM | None = None
    top_k_vocab_size: int | None = None

    def __init__(self, run: Run) -> None:
        self.profile, self.dtype, served = (
            run.teacher.profile,
            run.compute_dtype,
            served_teacher_in(run.teacher),
        )
        self.hidden_size = (served.checkpoint if served else run.models["teacher"].spec).hidden_size

    def identity(self, world: World, known: object = None) -> None:
        return None

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        pass

    def load(self, options: LoadOptions) -> None:
        self._head = torch.empty(self.profile.vocab_size, self.hidden_size, dtype=self.dtype)

    def output(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        hidden = torch.empty(len(batch.loss_indices), self.hidden_size, dtype=self.dtype)
        return with_head(hidden, [self._head], mode)

"""The recipe's own step, on fake tensors, at the largest batch that the config allows."""

import dataclasses
import io
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.attention.flex import padded_length
from tt_ext.attention.packed import PackedAttention, causal_attention
from tt_ext.commands.plan.hardware import Hardware
from tt_ext.commands.plan.known_models import with_known_shapes
from tt_ext.compat.fake_run import Meter, fake_mesh, metered_fakes
from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import DEFAULT_MAX_SEQ_LEN
from tt_ext.data.samples import Document, document
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.generation.kv_cache import KVCache
from tt_ext.guard.injection import Injector
from tt_ext.losses import closed_form
from tt_ext.losses.components import Objectives
from tt_ext.losses.fused import GPU_CHUNK_SIZE, FusedObjective
from tt_ext.losses.objective import HiddenStates, LossOutput, LossWeights, Objective
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.teacher.cache.cached_teacher import head_readout
from tt_ext.training.optimizer import Optimizing
from tt_ext.training.setup import Pair
from tt_ext.training.step import Engine, TrainingStep, count_tokens
from tt_ext.utils.execution_mode import ExecutionMode, safe_mode

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Footprint:
    """Of one rank, in bytes. Activations and the loss peak at different moments, so the parts can exceed `peak`."""

    parts: dict[str, int]
    peak: int
    tokens: int  # a step, on all ranks
    operations: int  # of matrix products, a step, on all ranks


def max_seq_len(config: Config) -> int:
    is_ours = config.tokenizer["_component_"].startswith("tt_ext.")
    length = config.tokenizer.get("max_seq_len", DEFAULT_MAX_SEQ_LEN if is_ours else None)
    if length is None:
        raise UserError(
            "With no tokenizer.max_seq_len, memory follows the longest row. Set it to get a plan."
        )
    return length


def simulate(config: Config, hardware: Hardware) -> Footprint:
    with (
        tempfile.TemporaryDirectory() as scratch,
        redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        fake_mesh(hardware.ranks) as mesh,
    ):
        plain = dataclasses.replace(
            config, compile=False, teacher_cache=None, optimizer=_optimizer(config, hardware)
        )
        pair = Pair(with_known_shapes(plain, Path(scratch)), hardware.gpu)
        world = World(_CPU, size=hardware.ranks, mesh=mesh)
        objectives = pair.objectives(torch.device("meta"))  # No kernel can run on fake tensors.
        if config.teacher_cache:
            pair.teacher = _StoredTeacher(pair)
        if isinstance(tokens := pair.student.train_tokens, list):
            pair.student.train_token_ids = list(range(len(tokens)))  # Only their number matters here.
        for model in pair.models.values():
            model.prepare(world)
            model.attention = _PaddedAsFlex if hardware.gpu else PackedAttention
        with metered_fakes() as meter:
            on_gpu = hardware.gpu is not None
            loss = _MeteredLoss(_as_on_gpu(objectives.fast) if on_gpu else objectives.fast, meter)
            objectives = Objectives(loss, _as_on_gpu(objectives.safe) if on_gpu else objectives.safe)
            injector = Injector(dataclasses.replace(config.guard.inject, fault=None), pair.student, None)
            return _measure(Engine(pair, objectives, world, 0, injector), meter, loss)


def _measure(engine: Engine, meter: Meter, loss: "_MeteredLoss") -> Footprint:
    pair, config, parts = engine.pair, engine.pair.config, dict[str, int]()
    _fill(pair.student)
    parts["student"] = meter.held
    _fill(pair.teacher.model) if pair.teacher.model else pair.teacher.load(engine.world)
    parts["teacher"] = meter.held - parts["student"]
    optimizing = Optimizing(config, pair.student, total_steps=2)
    for parameter in optimizing.parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizing.update(0.0)  # Every step but the first finds the optimizer's state there.
    parts["optimizer"] = meter.held - sum(parts.values())
    optimizing.advance()
    # Saving a checkpoint copies the trained weights and the optimizer's state to the host's memory.
    trained_bytes = sum(shards.local(parameter).nbytes for parameter in optimizing.parameters)
    saved_bytes = trained_bytes + meter.held - parts["student"] - parts["teacher"]
    peak_of_saving = meter.held + saved_bytes if pair.gpu is None else 0

    length, accumulation = max_seq_len(config), config.gradient_accumulation_steps
    # A third micro-batch holds no more than the second.
    microbatches = [_documents([length] * config.batch_size)] * min(2, accumulation)
    before = meter.operations
    TrainingStep(engine, 1, {0: microbatches}, count_tokens(microbatches), labelled=True).accumulate(
        pair.mode
    )
    operations = (meter.operations - before) // len(microbatches) * accumulation * engine.world.size
    optimizing.update(0.0)
    optimizing.advance()
    if config.on_policy.fraction:
        _start_sampling(pair, length)
    outside = max(loss.peak_outside, meter.take_peak())
    parts |= {"activations": max(0, outside - sum(parts.values())), "loss": loss.own}
    peak = max(outside, loss.peak, peak_of_saving)
    parts["extra for the guard's safe path"] = extra = max(
        0, _safe_path_peak(engine, meter, microbatches) - peak
    )
    tokens = length * config.batch_size * accumulation * engine.world.size
    return Footprint(parts, peak + extra, tokens, operations)


def _safe_path_peak(engine: Engine, meter: Meter, microbatches: list[list[Document]]) -> int:
    """Of the guard's retry of a bad step, or 0 where that is known to need less than the step itself."""
    pair, guard = engine.pair, engine.pair.config.guard
    # It checkpoints activations and takes the loss in smaller chunks, so only fp32 can make it the larger.
    if not guard.enabled or pair.mode.precision != "fp16":
        return 0
    first, student = microbatches[:1], pair.student
    TrainingStep(engine, 1, {0: first}, count_tokens(first), labelled=True).accumulate(safe_mode(pair.mode))
    # A later micro-batch also finds the gradients there. Those of adapters wait unsharded.
    gradients = sum(
        4 * (p if student.has_adapters else shards.local(p)).numel() for p in student.trained().values()
    )
    return meter.take_peak() + (gradients if len(microbatches) > 1 else 0)


def _optimizer(config: Config, hardware: Hardware) -> dict[str, Any]:
    """On a GPU, torch steps all tensors at once unless told otherwise, which takes more memory."""
    block = config.optimizer
    is_open = "foreach" in components.parameters("optimizer", block) and not block.keys() & {
        "foreach",
        "fused",
    }
    return block | {"foreach": True} if hardware.gpu and is_open else block


def _fill(model: Model) -> None:
    state = {}
    for name, parameter in model.decoder.named_parameters():
        if shards.is_nf4(parameter):
            raise UserError(
                f"The planner cannot follow the nf4 tensors of `{model.key}`. Plan without quantize_base."
            )
        rows = torch.empty(shards.local(parameter).shape, dtype=parameter.dtype)
        state[name] = shards.sharded_like(parameter, rows)
    model.decoder.load_state_dict(state, strict=False, assign=True)


def _documents(lengths: list[int]) -> list[Document]:
    """They share no start, and all of their tokens are supervised."""
    return [document(np.full(length, number), np.ones(length)) for number, length in enumerate(lengths)]


def _start_sampling(pair: Pair, length: int) -> None:
    """The KV cache is largest for a full batch of prompts of which one is as long as can be."""
    config, student = pair.config, pair.student
    room = min(config.on_policy.max_new_tokens, length - 1)
    batch = Batch.of(_documents([length - room, *[2] * (config.on_policy.batch_size - 1)]), _CPU)
    with student.evaluating(), student.gathered():
        student.read_rows(
            batch.tokens, batch.positions, batch.loss_indices[:1], KVCache(batch.lengths, room), pair.mode
        )


def _as_on_gpu(objective: Objective) -> Objective:
    """Fake tensors are on the CPU, where the loss would take smaller chunks and blocks."""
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
        self, student: HiddenStates, teacher: HiddenStates, targets: Tensor, weights: LossWeights
    ) -> LossOutput:
        self.peak_outside, held = max(self.peak_outside, self.meter.take_peak()), self.meter.held
        terms = self.objective(student, teacher, targets, weights)
        peak = self.meter.take_peak()
        self.own, self.peak = max(self.own, peak - held), max(self.peak, peak)
        return terms


class _PaddedAsFlex(PackedAttention):
    """Keeps for the backward pass what flex does: padded copies of q, k and v, and the output."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        length = q.shape[2]
        padded: Sequence[Tensor] = [
            F.pad(x.to(v.dtype), (0, 0, 0, padded_length(length) - length)) for x in (q, k, v)
        ]
        return causal_attention(padded[0], padded[1], padded[2], 0.0, None).contiguous()[:, :, :length]


class _StoredTeacher:
    """A cache that need not exist yet: the head, and a hidden state for each supervised token."""

    model: Model | None = None

    def __init__(self, pair: Pair) -> None:
        self.profile, self.dtype = pair.teacher.profile, pair.dtype
        self._shape = pair.models["teacher"].backbone.head_parameters()[0].shape

    def load(self, world: World) -> None:
        self._head = torch.empty(self._shape, dtype=self.dtype)

    def readout(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        return head_readout(
            torch.empty(len(batch.loss_indices), self._shape[1], dtype=self.dtype), [self._head], mode
        )

"""The recipe's own step, on fake tensors, at the largest batch that the config allows."""

import dataclasses
import gc
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException

from tt_ext.attention.packed import PackedAttention
from tt_ext.config import blocks, components
from tt_ext.config.schema import DEFAULT_TEACHER, Config
from tt_ext.data.batch import Batch
from tt_ext.data.chat.tokenizer import DEFAULT_MAX_SEQ_LEN
from tt_ext.data.samples import Document, document
from tt_ext.errors import UserError
from tt_ext.generation.continuous_batching import PREFILL_TOKENS
from tt_ext.generation.interface import SamplingParams
from tt_ext.generation.local import MEMORY_FRACTION, gather_and_find_cache_shapes, merged_dtype
from tt_ext.generation.sampling import TokenSampler
from tt_ext.generation.slot_cache import KVCache, Prefill, PrefillAttention, bytes_per_token
from tt_ext.losses.objective import HiddenStates, LossOutput, LossWeights, Objective, Segment, TeacherOutput
from tt_ext.models.lora import mergeable_layers, merged_bytes
from tt_ext.planner.hardware import GIB, Hardware
from tt_ext.planner.known_models import with_known_shapes
from tt_ext.planner.prequantized import shrink_if_prequantized, without_library_checks
from tt_ext.planner.stand_ins import replacing_kernels, with_stand_ins
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.execution_mode import ExecutionMode, safe_mode
from tt_ext.runtime.fake_run import Meter, TooManyOperators, fake_mesh, metered_fakes
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.sharding import local
from tt_ext.runtime.world import World
from tt_ext.training import setup
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.preflight.memory import open_layouts
from tt_ext.training.run import Run
from tt_ext.training.step import TrainingStep, count_tokens

Progress = Callable[[str], None]
"""Gets a short phrase before each simulation."""

_CPU = torch.device("cpu")
# torch gives cuBLAS up to 32 MiB for each thread and stream: the forward pass, the backward pass, and sampling's two.
_WORKSPACE_BYTES = 4 * 32 * 2**20
# The allocator hands out blocks that are up to 1 MiB too large, and Inductor orders and fuses kernels in its own way.
_MARGIN = 0.02
# Assumed for vLLM: its CUDA context and graphs, which stay while it sleeps, and what it leaves free while awake.
VLLM_OWN_BYTES, _VLLM_LEAVES_FREE = 2 * GIB, 4 * GIB
_USUAL_PROMPT = 1024  # tokens, to tell how many samples the KV cache holds


@dataclass(frozen=True)
class Footprint:
    """One rank's bytes. The parts peak at different times, so they can sum to more than `peak`."""

    parts: dict[str, int]
    peak: int
    tokens: int  # per step, over all ranks
    operations: int  # FLOPs of matrix multiplications per step, over all ranks
    frozen_weights: str  # "replicate" or "shard", as simulated
    fsdp_shard_size: int
    cache_tokens: int | None = None  # that the sampler has room for. None if no step samples on this GPU.
    # The sampler sizes its KV cache by the memory that it finds free, so its peak may reach into the headroom.
    in_headroom: int = 0

    @property
    def needed(self) -> int:
        """What the budget must cover."""
        return self.peak - self.in_headroom

    def samples_at_once(self, config: Config) -> int:
        """Up to `on_policy.batch_size`, if each has a usual prompt and the longest answer."""
        most = config.on_policy.batch_size
        if self.cache_tokens is None:
            return most
        length = min(max_seq_len(config), _USUAL_PROMPT + config.on_policy.max_new_tokens)
        return min(most, self.cache_tokens // length)


def no_progress(_text: str) -> None:
    pass


def max_seq_len(config: Config) -> int:
    has_default = config.tokenizer["_component_"].startswith("tt_ext.")
    length = config.tokenizer.get("max_seq_len", DEFAULT_MAX_SEQ_LEN if has_default else None)
    if length is None:
        raise UserError(
            "Without tokenizer.max_seq_len, memory depends on the longest row. Set it to get a plan."
        )
    return length


def simulate(
    config: Config, hardware: Hardware, progress: Progress = no_progress, limit: float = math.inf
) -> Footprint:
    """With the layout that a run would choose. It may stop once the peak is over `limit`, with a lower bound."""
    layout, footprint = choose_layout(config, hardware, progress)
    if footprint is None:
        progress(_describe(layout, hardware))
        footprint = _simulate(layout, hardware, limit)
    return footprint


def choose_layout(
    config: Config, hardware: Hardware, progress: Progress = no_progress, max_operators: float = math.inf
) -> tuple[Config, Footprint | None]:
    """The first of `open_layouts` that fits and leaves the sampler room, with its footprint.

    Or else the last, which is not simulated.
    """
    if hardware.ranks == 1 or hardware.gpu is None:
        return config, None  # A run on the CPU does not ask the planner.
    *faster, smallest = (
        dataclasses.replace(config, frozen_weights=layout.frozen_weights, fsdp_shard_size=layout.shard_size)
        for layout in open_layouts(blocks.sharding_config(config), hardware.ranks, hardware.ranks_per_node)
    )
    for layout in faster:
        progress(_describe(layout, hardware))
        footprint = _simulate(layout, hardware, hardware.budget, max_operators)
        has_room = footprint.samples_at_once(layout) == layout.on_policy.batch_size
        if footprint.needed <= hardware.budget and has_room:
            return layout, footprint
    return smallest, None


def _describe(config: Config, hardware: Hardware) -> str:
    text = f"simulating a micro-batch of {config.batch_size} x {max_seq_len(config):,} tokens on {hardware}"
    return text if hardware.ranks == 1 else f"{text}, with frozen_weights={config.frozen_weights}"


def _simulate(config: Config, hardware: Hardware, limit: float, max_operators: float = math.inf) -> Footprint:
    if not gc.get_freeze_count():
        gc.freeze()  # Each full collection would otherwise walk all that torch and transformers have imported.
    with (
        tempfile.TemporaryDirectory() as scratch,
        captured_logs(),
        warnings.catch_warnings(action="ignore"),
        fake_mesh(hardware.ranks) as mesh,
        replacing_kernels(is_gpu=hardware.gpu is not None),
        without_library_checks(),
    ):
        compiles = config.compile and hardware.gpu is not None
        config = dataclasses.replace(config, compile=compiles, seed=0, optimizer=_optimizer(config, hardware))
        world = World(_CPU, size=hardware.ranks, mesh=mesh)
        run = run_on_meta(with_known_shapes(config, Path(scratch)), world, hardware.gpu)
        run = with_stand_ins(run, config.attention.backend)
        try:
            with metered_fakes(max_operators) as meter:
                return _measure(run, max_seq_len(config), meter, limit, hardware.headroom)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UserError(
                f"The planner cannot size these models: one of them chooses what to compute from its tensors' "
                f"values ({error.func}), and the planner's tensors have none. Try a run with max_steps=2 instead."
            ) from error
        except TooManyOperators as error:
            raise UserError(
                f"A step of these models calls over {max_operators:,} operators. `tt-ext plan` has no such limit."
            ) from error


def run_on_meta(config: Config, world: World, gpu: GpuInfo | None) -> Run:
    """Sharded, with no weight read. It needs no network, and no cache."""
    models = setup.build_models(config, world, gpu=gpu, for_training=True, use_cache=False)
    # Fake tensors cannot run the Triton kernel.
    objectives = setup.build_objectives(config, models, torch.device("meta"))
    tokens = config.model.get("train_tokens")
    token_ids = list(range(len(tokens))) if isinstance(tokens, list) and config.model.get("lora_rank") else []
    models = setup.with_sharding(
        dataclasses.replace(models, train_token_ids=token_ids), blocks.sharding_config(config)
    )
    for role, model in models.models.items():
        model.prepare(models.load_options(role))
    return Run(**vars(models), config=blocks.training_config(config), objectives=objectives)


def _measure(run: Run, length: int, meter: Meter, limit: float, headroom: int) -> Footprint:
    config, world, sharding = run.config, run.world, run.sharding
    accumulation = config.gradient_accumulation_steps
    optimizer, parts = _allocate(run, meter)
    resident = peak = sum(parts.values())
    if run.gpu is None:
        # Saving a checkpoint frees the gradients, and copies the trained weights and the optimizer's state.
        gradients = sum(local(parameter).nbytes for parameter in optimizer.parameters)
        peak += parts["optimizer"] - gradients
    # Each teacher gets a whole micro-batch. Later ones need no more memory than the second.
    microbatches = [_documents([length] * config.batch_size, name) for name in run.teachers]
    microbatches += microbatches[: accumulation > 1]
    loss, operations = _MeteredLoss(run.objectives.fast, meter), 0
    if peak <= limit:
        before = meter.operations
        _run_step(
            dataclasses.replace(run, objectives=run.objectives._replace(fast=loss)), microbatches, run.mode
        )
        operations = (meter.operations - before) // len(microbatches) * accumulation * world.size
        optimizer.update(0.0)
        optimizer.advance()
    outside = max(loss.peak_outside, meter.take_peak())
    parts |= {"activations": max(0, outside - resident), "loss": loss.own}
    peak = max(peak, outside, loss.peak)
    sampling_peak, cache_tokens = 0, None
    on_policy = config.on_policy
    if on_policy.fraction and not on_policy.url and peak <= limit:
        cache_tokens = (_sample_in_vllm if on_policy.starts_vllm else _sample)(run, meter, length)
        sampling_peak = meter.take_peak()
        parts["sampling"] = sampling_peak - resident
    safe_peak = _safe_path_peak(run, meter, microbatches) if peak <= limit else 0
    parts["extra for the guard's safe path"] = max(0, safe_peak - max(peak, sampling_peak))
    step_peak = max(peak, safe_peak)
    peak = max(step_peak, sampling_peak)
    if run.gpu:
        parts["workspaces and margin"] = _WORKSPACE_BYTES + int(_MARGIN * peak)
    # Our sampler cannot make its cache smaller than one sequence.
    adapts = not on_policy.uses_vllm and (cache_tokens or 0) >= length
    if on_policy.starts_vllm:
        parts["vLLM's context and graphs"] = VLLM_OWN_BYTES
    return Footprint(
        parts,
        peak + parts.get("workspaces and margin", 0) + on_policy.starts_vllm * VLLM_OWN_BYTES,
        length * config.batch_size * accumulation * world.size,
        operations,
        "replicate" if sharding is None or sharding.replicates_frozen else "shard",
        sharding.shard_size if sharding else 1,
        cache_tokens,
        min(headroom, peak - step_peak) if adapts else 0,
    )


def _allocate(run: Run, meter: Meter) -> tuple[ScheduledOptimizer, dict[str, int]]:
    """What stays in memory between steps, and its bytes by part."""
    run.student.allocate()
    parts = {"student": meter.allocated}
    for model in run.teachers.models.values():
        model.allocate()
        shrink_if_prequantized(model, run.gpu, meter)
        meter.take_peak()  # Discarded: a real run never holds a pre-quantized teacher at full size.
    run.teachers.each(lambda one: one.backend.load(run.load_options(one.config.role)))
    parts["teacher"] = meter.allocated - parts["student"]
    optimizer = ScheduledOptimizer(run.config, run.student.trainable().values(), total_steps=2)
    for parameter in optimizer.parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.update(0.0)  # Allocates the optimizer's state, which every step after the first has.
    parts["optimizer"] = meter.allocated - sum(parts.values())
    optimizer.advance()
    return optimizer, parts


def _run_step(run: Run, microbatches: list[list[Document]], mode: ExecutionMode) -> None:
    TrainingStep(run, 1, {0: microbatches}, count_tokens(microbatches), has_labels=True).accumulate_gradients(
        mode
    )


def _safe_path_peak(run: Run, meter: Meter, microbatches: list[list[Document]]) -> int:
    """The peak of the guard's retry of a bad step, or 0 where the retry needs less than the step itself."""
    config, student = run.config, run.student
    # The retry gives up compile and the Triton loss, but activation checkpointing saves more than they do.
    # So outside fp16, it can need more than the step only if the step checkpoints activations too.
    checkpoints = (
        student.config.enable_activation_checkpointing or student.config.enable_activation_offloading
    )
    if not config.guard.enabled or not (run.mode.precision == "fp16" or (run.gpu and checkpoints)):
        return 0
    _run_step(run, microbatches[: len(run.teachers)], safe_mode(run.mode))
    # Later micro-batches also hold the accumulated gradients, which for adapters are not sharded yet.
    gradients = sum(
        4 * (p if student.spec.has_adapters else local(p)).numel() for p in student.trainable().values()
    )
    return meter.take_peak() + (gradients if config.gradient_accumulation_steps > 1 else 0)


def _sample(run: Run, meter: Meter, length: int) -> int | None:
    """The largest prefill and a draw for each slot, beside the largest KV cache that the sampler would make.

    Returns how many tokens it has room to cache, or None on the CPU and for a model that cannot use its cache.
    """
    student, batch_size, cache_tokens = run.student, run.config.on_policy.batch_size, None
    mode = dataclasses.replace(run.mode, compile=False, fp8_matmul=False)
    with student.evaluating(), student.gathered():
        shapes = gather_and_find_cache_shapes(student, mode, _CPU)
        token_bytes, tokens, merged = bytes_per_token(shapes), batch_size * length, 0
        if run.gpu:
            share = int(MEMORY_FRACTION * max(0, run.gpu.memory - meter.allocated))
            if student.spec.can_use_kv_cache and token_bytes:
                cache_tokens = share // token_bytes
                tokens = min(tokens, max(length, cache_tokens))
            # The sampler merges the weights if they fit beside the cache, and both then take no more than its share.
            merged = merged_bytes(mergeable_layers(student.module), merged_dtype(student, run.mode))
            if cache_tokens is not None:
                merged = min(merged, max(0, share - tokens * token_bytes)) if merged <= share else 0
            elif merged + tokens * token_bytes > share:
                merged = 0
        if student.spec.can_use_kv_cache:
            slots = min(tokens // length, max(1, PREFILL_TOKENS // length))
            batch = Batch.of(_documents([length] * slots), _CPU)
            prompts = [Prefill(slot, doc.tokens) for slot, doc in enumerate(batch.documents)]
            attention: PackedAttention = PrefillAttention(KVCache(shapes, slots, length, _CPU), prompts)
            other_slots = (tokens - slots * length) * token_bytes
        else:  # It has no KV cache, and runs the whole sequences again for each new token.
            batch = Batch.of(_documents([length] * batch_size), _CPU)
            attention, other_slots = PackedAttention(batch.lengths), 0
        held = torch.empty(merged + other_slots, dtype=torch.uint8)
        last_only = dataclasses.replace(batch, loss_indices=batch.loss_indices[:1])
        hidden = student.hidden_states(last_only, attention, mode)[:1].expand(batch_size, -1)
        sampler = TokenSampler(
            SamplingParams(run.config.on_policy.temperature), student.spec.vocab_size, _CPU
        )
        sampler.draw(student.head(mode).logits(hidden), torch.zeros(batch_size, dtype=torch.float64))
        del held
    return cache_tokens


def _sample_in_vllm(run: Run, meter: Meter, length: int) -> int | None:
    """vLLM takes what is free. The least that it starts with is its weights and a cache for one longest sequence."""
    student, mode = run.student, dataclasses.replace(run.mode, compile=False, fp8_matmul=False)
    with student.evaluating(), student.gathered():
        token_bytes = bytes_per_token(gather_and_find_cache_shapes(student, mode, _CPU))
    meter.take_peak()  # Discarded: a real run does not gather the whole student for vLLM.
    weights = student.spec.num_params * run.compute_dtype.itemsize
    # It leaves room for the gradients, since the guard samples while there are some.
    taken = weights + sum(local(parameter).nbytes for parameter in student.trainable().values())
    meter.hold_briefly(taken + length * token_bytes)
    if not (run.gpu and token_bytes):
        return None
    free = run.gpu.memory - meter.allocated - taken - VLLM_OWN_BYTES - _VLLM_LEAVES_FREE
    return max(0, free) // token_bytes


def _optimizer(config: Config, hardware: Hardware) -> dict[str, Any]:
    """On a GPU, torch's optimizers default to `foreach`, which takes more memory."""
    block = config.optimizer
    uses_default = "foreach" in components.parameters("optimizer", block) and not block.keys() & {
        "foreach",
        "fused",
    }
    return block | {"foreach": True} if hardware.gpu and uses_default else block


def _documents(lengths: list[int], teacher_id: str = DEFAULT_TEACHER) -> list[Document]:
    """Worst-case documents: they share no prefix, and all of their tokens are supervised."""
    return [
        document(np.full(length, number), np.ones(length))._replace(teacher_id=teacher_id)
        for number, length in enumerate(lengths)
    ]


class _MeteredLoss:
    def __init__(self, objective: Objective, meter: Meter) -> None:
        self.objective, self.meter = objective, meter
        self.own = self.peak = self.peak_outside = 0

    def __call__(
        self,
        student: HiddenStates,
        teacher: TeacherOutput | list[Segment],
        targets: Tensor,
        weights: LossWeights,
    ) -> LossOutput:
        self.peak_outside, allocated = max(self.peak_outside, self.meter.take_peak()), self.meter.allocated
        output = self.objective(student, teacher, targets, weights)
        peak = self.meter.take_peak()
        self.own, self.peak = max(self.own, peak - allocated), max(self.peak, peak)
        return output

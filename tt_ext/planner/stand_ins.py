"""Parts of a run that cannot run on fake CPU tensors, replaced by parts that take the same memory."""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, causal_attention, repeat_key_heads
from tt_ext.attention.varlen import SUPPORTS_GQA
from tt_ext.compression import qat
from tt_ext.config.schema import AttentionBackend
from tt_ext.losses import closed_form
from tt_ext.losses.aligned import ChunkLoss
from tt_ext.losses.components import Objectives
from tt_ext.losses.fused import GPU_CHUNK_SIZE, FusedObjective
from tt_ext.losses.objective import ChunkResult, LossWeights, Objective
from tt_ext.losses.reference import Divergence
from tt_ext.models import fp8
from tt_ext.runtime import fake_compile
from tt_ext.runtime.torch_internals import allow_recompiles
from tt_ext.teacher.stand_ins import stand_ins_for
from tt_ext.training.run import Run


@contextmanager
def replacing_kernels(is_gpu: bool) -> Iterator[None]:
    """Around building a run and running it."""
    # Past this limit Dynamo would run a layer eagerly, and one process may plan many models.
    allow_recompiles(256)
    with (
        mock.patch.dict(os.environ, TORCH_COMPILE_BACKEND=fake_compile.BACKEND),
        mock.patch.object(qat, "CPU_VALUES", qat.GPU_VALUES),
        mock.patch.object(F, "grouped_mm", _as_one_expert),
        mock.patch.object(torch, "bincount", _count_for_each_expert),
        mock.patch.object(fp8, "emulated_matmul", fp8.scaled_matmul) if is_gpu else nullcontext(),
    ):
        yield


def with_stand_ins(run: Run, backend: AttentionBackend) -> Run:
    run = dataclasses.replace(run, teachers=stand_ins_for(run.teachers, run.student, run.compute_dtype))
    if run.gpu is None:
        return run
    # Tracing a recurrent layer's loop over the tokens would take hours. Eager code needs at least as much memory.
    compiles = run.mode.compile and all(model.spec.can_use_kv_cache for model in run.models.values())
    may_repeat = (backend in ("auto", "varlen") and not SUPPORTS_GQA) or (backend == "sdpa" and not compiles)
    for model in run.models.values():
        model.attention = _RepeatingKeyHeads if may_repeat else _AsOneKernel
    if compiles:
        run.student.blocks()[0].register_forward_pre_hook(_as_a_later_block)
    fast, safe = (as_on_gpu(objective, _as_triton_loss) for objective in run.objectives)
    return dataclasses.replace(
        run,
        mode=dataclasses.replace(run.mode, compile=compiles),
        objectives=Objectives(fast, _TwoChunks(**vars(safe)) if isinstance(safe, FusedObjective) else safe),
    )


def _as_a_later_block(_block: nn.Module, args: tuple[Any, ...]) -> None:
    """An input with no gradient would need a graph of its own, which takes seconds to trace and saves little memory."""
    if args and torch.is_grad_enabled():
        args[0].requires_grad_()


def _as_one_expert(tokens: Tensor, experts: Tensor, offs: Tensor) -> Tensor:
    """The memory and FLOPs of `grouped_mm`, which do not depend on the routing. Its fake kernel takes no fp32."""
    return tokens @ experts[0]


def _count_for_each_expert(chosen: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The shape of `bincount` in the router loss of older transformers, where no value reaches `minlength`."""
    return (chosen if weights is None else weights).new_zeros(minlength)


def as_on_gpu(objective: Objective, fastest: ChunkLoss = closed_form.loss_and_gradient) -> Objective:
    """Gives the loss its GPU chunk size, and `fastest` in place of the CPU's own chunk loss."""
    if not isinstance(objective, FusedObjective):
        return objective
    chunk_loss = fastest if objective.chunk_loss is closed_form.by_blocks else objective.chunk_loss
    return dataclasses.replace(
        objective, chunk_size=objective.chunk_size or GPU_CHUNK_SIZE, chunk_loss=chunk_loss
    )


def _as_triton_loss(
    student: Tensor, teacher: Tensor, targets: Tensor, divergence: Divergence, weights: LossWeights | None
) -> ChunkResult:
    """The kernel allocates two numbers for each token, and writes the gradient over the student's logits."""
    class_losses, kd_losses = student.new_empty(2, len(targets), dtype=torch.float32)
    return class_losses, kd_losses, None if weights is None else student


class _TwoChunks(FusedObjective):
    """Later chunks need no more memory than the second, and the guard's safe path has hundreds."""

    def _chunks(self, *args: Any) -> Iterator[Any]:
        return itertools.islice(super()._chunks(*args), 2)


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


class _RepeatingKeyHeads(_AsOneKernel):
    """For a kernel that needs a key head for each query head."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().attend(q, *repeat_key_heads(q, k, v), *args, **kwargs)

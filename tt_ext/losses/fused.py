"""Both heads, the loss and its gradient, a chunk of tokens at a time: full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tt_ext.losses import closed_form
from tt_ext.losses.objective import (
    ChunkResult,
    HiddenStates,
    LossOutput,
    LossWeights,
    TeacherOutput,
    teacher_logits,
)
from tt_ext.losses.reference import Divergence, at_least_fp32

GPU_CHUNK_SIZE, _CPU_CHUNK_SIZE = 1024, 256

ChunkLoss = Callable[[Tensor, Tensor, Tensor, Divergence, LossWeights | None], ChunkResult]


@dataclass(frozen=True)
class FusedObjective:
    divergence: Divergence
    chunk_size: int | None = None
    chunk_loss: ChunkLoss = closed_form.loss_and_gradient
    chunk_divisor: int = 1  # shrinks the chunks, for a chunk loss that needs more memory for each token

    def __call__(
        self, student: HiddenStates, teacher: TeacherOutput, targets: Tensor, weights: LossWeights
    ) -> LossOutput:
        """`weights` includes the loss scale and is applied here, so that half-precision gradients cannot underflow."""
        hidden = student.hidden
        inputs = [hidden, *student.trainable]
        training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        # Zeros even with no chunk: every rank must bring the same gradients to FSDP's reduction.
        gradients = [at_least_fp32(torch.zeros_like(x)) for x in inputs] if training else []
        sums = hidden.new_zeros(2, dtype=torch.float64)
        size = self.chunk_size or (GPU_CHUNK_SIZE if hidden.is_cuda else _CPU_CHUNK_SIZE)
        size = max(1, size // self.chunk_divisor)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            sums += self._chunk(student, teacher, targets, chunk, weights, gradients)
        loss = weights[0] * sums[0] + weights[1] * sums[1]
        return LossOutput(
            _KnownGradients.apply(loss, gradients, *inputs) if training else loss,
            {"class_loss": sums[0], "kd_loss": sums[1]},
        )

    def _chunk(
        self,
        student: HiddenStates,
        teacher: TeacherOutput,
        targets: Tensor,
        chunk: slice,
        weights: LossWeights,
        gradients: list[Tensor],
    ) -> Tensor:
        """The chunk's two sums. Adds its gradients to `gradients`, if there are any."""
        hidden = student.hidden[chunk].detach().requires_grad_(bool(gradients))
        logits = student.head(hidden)
        with torch.no_grad():
            class_losses, kd_losses, grad_logits = self.chunk_loss(
                logits.detach(),
                teacher_logits(teacher, logits, chunk),
                targets[chunk],
                self.divergence,
                weights if gradients else None,
            )
        if grad_logits is not None:
            # Autograd takes it through the head, so a LoRA head works and a frozen one costs nothing.
            chunk_gradients = torch.autograd.grad(
                logits, [hidden, *student.trainable], grad_logits.to(logits.dtype)
            )
            for total, gradient in zip([gradients[0][chunk], *gradients[1:]], chunk_gradients, strict=True):
                total.add_(gradient)
        return torch.stack([class_losses, kd_losses]).sum(1, dtype=torch.float64)


class _KnownGradients(torch.autograd.Function):
    """Joins a value to inputs whose gradients are already computed."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*(g.to(x.dtype) for g, x in zip(gradients, inputs, strict=True)))
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * upstream for gradient in ctx.saved_tensors)

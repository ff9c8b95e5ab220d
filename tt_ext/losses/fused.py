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
    # Takes the place of `chunk_loss` in a run with no teacher.
    cross_entropy: Callable[[Tensor, Tensor, LossWeights | None], ChunkResult] = (
        closed_form.cross_entropy_and_gradient
    )

    def __call__(
        self, student: HiddenStates, teacher: TeacherOutput, targets: Tensor, weights: LossWeights
    ) -> LossOutput:
        """`weights` includes the loss scale and is applied here, so that half-precision gradients cannot underflow."""
        hidden = student.hidden
        inputs = [hidden, *student.trainable]
        training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        # A rank with no supervised token still needs zero gradients, since FSDP reduces them over all ranks.
        gradients = [at_least_fp32(torch.zeros_like(x)) for x in inputs] if training else []
        sums = hidden.new_zeros(2, dtype=torch.float64)
        size = self.chunk_size or (GPU_CHUNK_SIZE if hidden.is_cuda else _CPU_CHUNK_SIZE)
        size = max(1, size // self.chunk_divisor)
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            sums += self._chunk(student, teacher, targets, chunk, weights, gradients)
        terms = {"class_loss": sums[0], "kd_loss": sums[1]}
        loss = weights.total(terms)
        return LossOutput(_KnownGradients.apply(loss, gradients, *inputs) if training else loss, terms)

    def _chunk(
        self,
        student: HiddenStates,
        teacher: TeacherOutput,
        targets: Tensor,
        chunk: slice,
        weights: LossWeights,
        gradients: list[Tensor],
    ) -> Tensor:
        """The chunk's summed class loss and divergence. Adds its gradients to `gradients`, if there are any."""
        hidden = student.hidden[chunk].detach().requires_grad_(bool(gradients))
        logits = student.head(hidden)
        grad_weights = weights if gradients else None
        with torch.no_grad():
            if teacher is None:
                result = self.cross_entropy(logits.detach(), targets[chunk], grad_weights)
            else:
                of_teacher = teacher_logits(teacher, logits, chunk)
                result = self.chunk_loss(
                    logits.detach(), of_teacher, targets[chunk], self.divergence, grad_weights
                )
                del of_teacher  # It is as large as the logits, and the backward pass below does not need it.
        class_losses, kd_losses, grad_logits = result
        if grad_logits is not None:
            # Autograd backpropagates through the head, so a LoRA head works and a frozen one gets no gradient.
            chunk_gradients = torch.autograd.grad(
                logits, [hidden, *student.trainable], grad_logits.to(logits.dtype)
            )
            for total, gradient in zip([gradients[0][chunk], *gradients[1:]], chunk_gradients, strict=True):
                total.add_(gradient)
        return torch.stack([class_losses, kd_losses]).sum(1, dtype=torch.float64)


class _KnownGradients(torch.autograd.Function):
    """Makes `value` differentiable with respect to `inputs`, using gradients that are already computed."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*(g.to(x.dtype) for g, x in zip(gradients, inputs, strict=True)))
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, *(gradient * grad_output for gradient in ctx.saved_tensors)

"""Both heads, the loss and its gradient, a chunk of tokens at a time: full logits never exist."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tt_ext.losses import closed_form
from tt_ext.losses.aligned import AlignedLoss, ChunkLoss, CrossEntropy
from tt_ext.losses.alignment import Span
from tt_ext.losses.objective import (
    AlignedStates,
    AnyEndToken,
    ChunkResult,
    HiddenStates,
    LabelledEnds,
    LossOutput,
    LossWeights,
    Segment,
    TeacherOutput,
    TopK,
    as_segments,
    teacher_logits,
)
from tt_ext.losses.reference import Divergence, at_least_fp32

GPU_CHUNK_SIZE, _CPU_CHUNK_SIZE = 1024, 256
_BLOCKS_PER_CHUNK = 8  # Across tokenizers, a chunk is summed in blocks, since its float64 copies are large.

# From a chunk's student logits, and the weights if a gradient is wanted.
_LossOfLogits = Callable[[Tensor, LossWeights | None], ChunkResult]


@dataclass(frozen=True)
class FusedObjective:
    divergence: Divergence
    chunk_size: int | None = None
    chunk_loss: ChunkLoss = closed_form.loss_and_gradient
    chunk_divisor: int = 1  # shrinks the chunks, for a chunk loss that needs more memory for each token
    # The class loss alone, for a run with no teacher or with another tokenizer.
    cross_entropy: CrossEntropy = closed_form.cross_entropy_and_gradient

    def __call__(
        self,
        student: HiddenStates,
        teacher: TeacherOutput | list[Segment],
        targets: Tensor,
        weights: LossWeights,
    ) -> LossOutput:
        """`weights` includes the loss scale and is applied here, so that half-precision gradients cannot underflow."""
        hidden = student.hidden
        inputs = [hidden, *student.trainable]
        training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        # A rank with no supervised token still needs zero gradients, since FSDP reduces them over all ranks.
        gradients = [at_least_fp32(torch.zeros_like(x)) for x in inputs] if training else []
        size = self.chunk_size or (GPU_CHUNK_SIZE if hidden.is_cuda else _CPU_CHUNK_SIZE)
        size = max(1, size // self.chunk_divisor)
        by_segment, own_terms = [], dict[str, Tensor]()
        for segment in as_segments(teacher, targets):
            by_segment.append(sums := hidden.new_zeros(2, dtype=torch.float64))
            for chunk, loss_of in self._over(segment)._chunks(segment.output, targets[segment.tokens], size):
                start = segment.tokens.start
                in_batch = slice(start + chunk.start, start + min(chunk.stop, segment.length))
                sums += self._chunk(student, in_batch, loss_of, weights, gradients)
            own_terms |= segment.own_terms(sums[1])
        class_loss, kd_loss = functools.reduce(torch.add, by_segment)
        terms = {"class_loss": class_loss, "kd_loss": kd_loss, **own_terms}
        loss = weights.total(terms)
        return LossOutput(_KnownGradients.apply(loss, gradients, *inputs) if training else loss, terms)

    def _over(self, segment: Segment) -> "FusedObjective":
        if segment.shared_vocab_size is None:
            return self
        return replace(self, divergence=replace(self.divergence, shared_vocab_size=segment.shared_vocab_size))

    def _chunks(
        self, teacher: TeacherOutput, targets: Tensor, size: int
    ) -> Iterator[tuple[slice, _LossOfLogits]]:
        if isinstance(teacher, AlignedStates):
            for span in teacher.alignment.spans(size):
                yield span.student, functools.partial(self._aligned_loss, teacher, targets, span, size)
            return
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            yield chunk, functools.partial(self._loss, teacher, targets, chunk)

    def _loss(
        self,
        teacher: HiddenStates | TopK | AnyEndToken | LabelledEnds | None,
        targets: Tensor,
        chunk: slice,
        logits: Tensor,
        weights: LossWeights | None,
    ) -> ChunkResult:
        if teacher is None:
            return self.cross_entropy(logits, targets[chunk], weights)
        of_teacher = teacher_logits(teacher, logits, chunk)
        return self.chunk_loss(logits, of_teacher, targets[chunk], self.divergence, weights)

    def _aligned_loss(
        self,
        teacher: AlignedStates,
        targets: Tensor,
        span: Span,
        size: int,
        logits: Tensor,
        weights: LossWeights | None,
    ) -> ChunkResult:
        block_size = max(1, size * self.chunk_divisor // _BLOCKS_PER_CHUNK)
        loss = AlignedLoss(
            teacher.alignment, self.divergence, self.chunk_loss, self.cross_entropy, block_size
        )
        # A teacher with no supervised token in the batch may have no hidden size either.
        of_teacher = teacher.logits(span.teacher) if span.teacher.stop > span.teacher.start else logits[:0]
        return loss(logits, of_teacher, targets, span, weights)

    def _chunk(
        self,
        student: HiddenStates,
        chunk: slice,
        loss_of: _LossOfLogits,
        weights: LossWeights,
        gradients: list[Tensor],
    ) -> Tensor:
        """The chunk's summed class loss and divergence. Adds its gradients to `gradients`, if there are any."""
        hidden = student.hidden[chunk].detach().requires_grad_(bool(gradients))
        logits = student.head(hidden)
        with torch.no_grad():
            class_losses, kd_losses, grad_logits = loss_of(logits.detach(), weights if gradients else None)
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

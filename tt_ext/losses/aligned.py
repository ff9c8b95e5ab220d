"""The loss across two tokenizers, for one chunk of logits.

Each term sums both models' token probabilities into the same outcomes. The ordinary chunk loss then takes the
divergence between those, and autograd carries its gradient back to the student's logits.

The sums are in float64, where a probability underflows only 700 nats below the likeliest token's. That saves
a maximum for each outcome, which would cost more than the wider type does.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tt_ext.losses.alignment import (
    COUNT,
    DEPTH,
    FIRST,
    NEXT_POSITION,
    NUM_SYMBOLS,
    POSITION,
    Alignment,
    SortedVocabulary,
    Span,
)
from tt_ext.losses.objective import LOG_ZERO, ChunkResult, LossWeights
from tt_ext.losses.reference import Divergence, at_least_fp32

ChunkLoss = Callable[[Tensor, Tensor, Tensor, Divergence, LossWeights | None], ChunkResult]
CrossEntropy = Callable[[Tensor, Tensor, LossWeights | None], ChunkResult]

# The probability of an outcome that the teacher has no token for. With 0, reverse KL would be infinite.
TEACHER_FLOOR = 1e-6
_TINY = 1e-300  # added to every mass, so that its log and that log's gradient are finite


@dataclass(frozen=True)
class AlignedLoss:
    alignment: Alignment
    divergence: Divergence
    chunk_loss: ChunkLoss
    cross_entropy: CrossEntropy
    block_size: int  # how many positions are in float64 at once

    def __call__(
        self, student: Tensor, teacher: Tensor, targets: Tensor, chunk: Span, weights: LossWeights | None
    ) -> ChunkResult:
        """The logits are those of `chunk.student` and `chunk.teacher`. The gradient replaces `student`."""
        class_losses, kd_losses = [], []
        carried = None  # the gradient that a block's terms give to the first position of the next block
        for block in self.alignment.spans(self.block_size, chunk.own):
            logits, num_own = student[_within(block.student, chunk.student)], _length(block.own)
            kd_loss, gradient = self._divergence(
                logits, teacher[_within(block.teacher, chunk.teacher)], block, weights
            )
            losses, _, class_gradient = self.cross_entropy(logits[:num_own], targets[block.own], weights)
            class_losses.append(losses.sum(dtype=torch.float64))
            kd_losses.append(kd_loss)
            if gradient is not None and class_gradient is not None:
                if carried is not None:
                    gradient[:1] += carried
                logits[:num_own] = class_gradient.add_(gradient[:num_own])
                carried = gradient[num_own:].clone()
        if carried is not None:
            student[_length(chunk.own) :] = carried
        return torch.stack(class_losses), torch.stack(kd_losses), None if weights is None else student

    def _divergence(
        self, student: Tensor, teacher: Tensor, block: Span, weights: LossWeights | None
    ) -> tuple[Tensor, Tensor | None]:
        """The sum of the block's terms, and its gradient with respect to `student`."""
        total = student.new_zeros((), dtype=torch.float64)
        logits = at_least_fp32(student).detach().requires_grad_(weights is not None)
        if not _length(block.token_terms) + _length(block.byte_terms):
            return total, None if weights is None else torch.zeros_like(logits)
        vocabularies, temperature = self.alignment.vocabularies, self.divergence.temperature
        outputs, gradients = [], []
        with torch.set_grad_enabled(weights is not None):
            student_probs = probabilities(logits, vocabularies.student, temperature)
            teacher_probs = probabilities(teacher, vocabularies.teacher, temperature)
            for terms, outcomes in ((block.token_terms, _token_outcomes), (block.byte_terms, _byte_outcomes)):
                if not _length(terms):
                    continue
                *masses, is_left_out = outcomes(self.alignment, block, student_probs, teacher_probs)
                of_student, of_teacher = (
                    _as_logits(mass, is_left_out, temperature, logits.dtype) for mass in masses
                )
                del masses
                with torch.no_grad():
                    no_targets = is_left_out.new_zeros(len(is_left_out), dtype=torch.long)
                    kd_weights = None if weights is None else LossWeights(0.0, weights.kd_loss)
                    _, losses, gradient = self.chunk_loss(
                        of_student.detach(), of_teacher, no_targets, self.divergence, kd_weights
                    )
                total += losses.sum(dtype=torch.float64)
                if gradient is not None:
                    outputs.append(of_student)
                    gradients.append(gradient)
        del student_probs, teacher_probs, of_teacher
        return total, torch.autograd.grad(outputs, logits, gradients)[0] if outputs else None


def probabilities(logits: Tensor, vocabulary: SortedVocabulary, temperature: float = 1.0) -> Tensor:
    """In float64, and in the order of the sorted vocabulary."""
    real = logits.gather(1, vocabulary.ids.expand(len(logits), -1)).double()
    return (real if temperature == 1 else real / temperature).softmax(-1)


def _as_logits(masses: Tensor, is_left_out: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    logits = masses.log().to(dtype)
    # The masses are at the temperature already, and the chunk loss will divide by it.
    return (logits if temperature == 1 else logits * temperature).masked_fill(is_left_out, LOG_ZERO)


def _token_outcomes(
    alignment: Alignment, block: Span, student_probs: Tensor, teacher_probs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where both models start a token: each one's mass in each class, and which classes are left out."""
    vocabularies, terms = alignment.vocabularies, alignment.terms
    positions = terms.token_positions[block.token_terms]

    def by_class(probs: Tensor, vocabulary: SortedVocabulary, indices: Tensor) -> Tensor:
        sums = probs.new_full((len(probs), len(vocabularies.class_symbols)), _TINY)
        return sums.scatter_add_(1, vocabulary.classes.expand_as(probs), probs).index_select(0, indices)

    student = by_class(student_probs, vocabularies.student, positions[:, 0] - block.student.start)
    teacher = by_class(teacher_probs, vocabularies.teacher, positions[:, 1] - block.teacher.start)
    is_left_out = terms.dropped[block.token_terms].gather(1, vocabularies.class_symbols.expand_as(student))
    # The residual is the one class in which a model may have no token.
    is_left_out[:, -1] = student[:, -1] == _TINY
    teacher[:, -1].masked_fill_(teacher[:, -1] == _TINY, TEACHER_FLOOR)
    return student, teacher, is_left_out


def _byte_outcomes(
    alignment: Alignment, block: Span, student_probs: Tensor, teacher_probs: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each model's mass on each next symbol and on the rest, and which of those outcomes are left out."""
    vocabularies, terms = alignment.vocabularies, block.byte_terms
    states, separate = alignment.terms.byte_states[terms], alignment.terms.separate[terms]
    sizes = (alignment.range_ends[terms.stop] - alignment.range_ends[terms.start]).tolist()

    def with_rest(masses: Tensor) -> Tensor:
        symbols = masses[:, 1:]
        rest = masses[:, :1] + symbols.masked_fill(separate[:, :-1], 0).sum(1, keepdim=True)
        return torch.cat([symbols, rest], dim=1)

    student = with_rest(
        _next_symbols(student_probs, vocabularies.student, states[:, 0], block.student.start, sizes[0])
    )
    masses = _next_symbols(teacher_probs, vocabularies.teacher, states[:, 1], block.teacher.start, sizes[1])
    teacher, teacher_total = with_rest(masses), masses.sum(1, keepdim=True)
    teacher = torch.where(teacher == 0, TEACHER_FLOOR * teacher_total, teacher)
    return student + _TINY, teacher + _TINY, ~separate | (student == 0) | (teacher_total == 0)


def _next_symbols(
    probs: Tensor, vocabulary: SortedVocabulary, states: Tensor, start: int, size: int
) -> Tensor:
    """[terms, 1 + NUM_SYMBOLS]: the mass whose next symbol is unknown, and then the mass on each symbol.

    `probs` begins at position `start`. `size` is the sum of the terms' COUNT, which the host knows.
    """
    num_terms, width, device = len(states), 1 + NUM_SYMBOLS, probs.device
    positions, next_positions = states[:, POSITION] - start, states[:, NEXT_POSITION] - start
    counts, depths = states[:, COUNT].contiguous(), states[:, DEPTH]

    # One entry for each token that begins with a term's prefix. Column 0 gets the prefix itself, if it is a token.
    term = torch.repeat_interleave(counts, output_size=size)
    token = (states[:, FIRST] - (counts.cumsum(0) - counts))[term] + torch.arange(size, device=device)
    cell = term * width + 1 + vocabulary.symbols[vocabulary.starts[token] + depths[term]]
    lengths = torch.searchsorted(cell, torch.arange(num_terms * width + 1, device=device)).diff()
    entries = probs.flatten().index_select(0, positions[term] * probs.shape[1] + token)
    masses = _SegmentSums.apply(entries[None], lengths, cell).view(num_terms, width)

    # Where the token did end here, the next position says how the mass of ending divides among the symbols.
    first_symbols = _SegmentSums.apply(probs, vocabulary.first_symbol_counts, vocabulary.first_symbols)
    has_ended = (states[:, NEXT_POSITION] >= 0)[:, None]
    ending = masses[:, :1] + (depths == 0)[:, None]
    following = first_symbols.index_select(0, next_positions.clamp(min=0)).masked_fill(~has_ended, 0)
    return torch.cat([ending.masked_fill(has_ended, 0), masses[:, 1:] + ending * following], dim=1)


class _SegmentSums(torch.autograd.Function):
    """Sums consecutive columns. `segments` has each column's segment, and `lengths` each segment's size.

    Most of a vocabulary begins with a space. On a GPU, `scatter_add` would add all of that to one address, one
    value after another, and `segment_reduce`'s own backward pass would give it to one thread.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, lengths: Tensor, segments: Tensor) -> Tensor:
        ctx.save_for_backward(segments)
        if values.numel() == 0:
            return values.new_zeros(len(values), len(lengths))
        # `unsafe` skips a check of the lengths, which would wait for the device.
        sums = torch.segment_reduce(values.flatten(), "sum", lengths=lengths.repeat(len(values)), unsafe=True)
        return sums.view(len(values), len(lengths))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return grad_output.gather(1, ctx.saved_tensors[0].expand(len(grad_output), -1)), None, None


def _length(span: slice) -> int:
    return span.stop - span.start


def _within(inner: slice, outer: slice) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)

"""`DistillLoss`, and the objective that `loss` and `kd_loss` give: fused where that is equal, else on logits."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchtune.modules import loss as stock

from tt_ext.errors import UserError, suggest
from tt_ext.losses import reference
from tt_ext.losses.aligned import ChunkLoss
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import (
    AlignedStates,
    HiddenStates,
    LossOutput,
    LossWeights,
    Objective,
    Segment,
    TeacherOutput,
    as_segments,
    teacher_logits,
)
from tt_ext.losses.reference import Divergence, DivergenceName
from tt_ext.runtime.logging import logger

Logits = Tensor | list[Tensor]

# Heads for one tokenizer differ by their padding, as Qwen's do by 128 outputs and Gemma's by 64.
_MAX_PADDING = 256

REAL_TOKENS: dict[tuple[int, int], int] = {}
"""From the student's and the teacher's vocab_size to the number of tokens that they share.

In a stock recipe, this global is the only way for the vocabulary check to pass its result to the loss.
"""


class DistillLoss(nn.Module):
    """`temperature**2` times a divergence between teacher and student, per supervised token.

    The recipe reads these settings and fuses the loss with both heads. When called directly, it takes logits.

    Args:
        divergence: `forward_kl` is KL(teacher || student); also `reverse_kl`, `jsd`, `tvd`.
        temperature: divides both sets of logits.
        beta: for `jsd`, the teacher's share of the mixture. 0 means forward KL and 1 reverse KL.
        chunk_size: the number of tokens whose logits the recipe holds at once. None is
            1,024 on a GPU and 256 on the CPU.
        ignore_index: the label of a position that is not supervised.
        num_output_chunks: a stock recipe wants the same number here as on `loss`.
    """

    def __init__(
        self,
        divergence: DivergenceName = "forward_kl",
        temperature: float = 1.0,
        beta: float = 0.5,
        chunk_size: int | None = None,
        ignore_index: int = -100,
        num_output_chunks: int = 8,
    ) -> None:
        super().__init__()
        names = typing.get_args(DivergenceName)
        if divergence not in names:
            raise UserError(f"kd_loss.divergence is '{divergence}'. {suggest(divergence, names)}")
        if not 0 < temperature < math.inf:
            raise UserError(f"kd_loss.temperature is {temperature}, but it must be above 0.")
        if not 0 <= beta <= 1:
            raise UserError(f"kd_loss.beta is {beta}, but it must be from 0 to 1.")
        if chunk_size is not None and chunk_size < 1:
            raise UserError(f"kd_loss.chunk_size is {chunk_size}, but it must be at least 1.")
        if divergence == "jsd" and beta in (0, 1):
            divergence = "reverse_kl" if beta else "forward_kl"
        self.divergence = Divergence(divergence, float(temperature), beta)
        self.chunk_size = chunk_size
        self.ignore_index = ignore_index
        self.num_output_chunks = num_output_chunks

    @torch.compiler.disable  # Its gradient is already formed in place, a chunk at a time.
    def forward(self, student_logits: Logits, teacher_logits: Logits, labels: Tensor) -> Tensor:
        """Logits [..., vocab_size], or chunks of them along dimension 1, and labels [...], already shifted.

        Returns the mean, or 0 with no labels.
        """
        count, losses = max(1, int((labels != self.ignore_index).sum())), []
        for student, teacher, targets in in_chunks(labels, student_logits, teacher_logits):
            # Ignored positions are removed before any arithmetic, so that nothing there can reach the gradient.
            is_supervised = targets != self.ignore_index
            shared_vocab_size = _real_tokens(student.shape[1], teacher.shape[1])
            objective = FusedObjective(
                dataclasses.replace(self.divergence, shared_vocab_size=shared_vocab_size), self.chunk_size
            )
            of_student, of_teacher = (
                HiddenStates(logits[is_supervised], torch.clone) for logits in (student, teacher.detach())
            )
            losses.append(
                objective(of_student, of_teacher, targets[is_supervised], LossWeights(0.0, 1 / count)).loss
            )
        return torch.stack(losses).sum().to(torch.promote_types(student.dtype, torch.float32))


def in_chunks(labels: Tensor, *logits: Logits) -> Iterator[tuple[Tensor, ...]]:
    """For each chunk: every model's logits as [tokens, vocab_size], then the labels as [tokens]."""
    lists = [[x] if isinstance(x, Tensor) else x for x in logits]
    is_one_chunk = len(lists[0]) == 1
    label_chunks = [labels] if is_one_chunk else labels.split([chunk.shape[1] for chunk in lists[0]], dim=1)
    for *chunks, label_chunk in zip(*lists, label_chunks, strict=True):
        yield *(chunk.reshape(-1, chunk.shape[-1]) for chunk in chunks), label_chunk.flatten()


def _real_tokens(student_vocab_size: int, teacher_vocab_size: int) -> int | None:
    if student_vocab_size == teacher_vocab_size:
        return None
    if checked := REAL_TOKENS.get((student_vocab_size, teacher_vocab_size)):
        return checked
    if abs(student_vocab_size - teacher_vocab_size) > _MAX_PADDING:
        raise UserError(
            f"The heads have {student_vocab_size:,} and {teacher_vocab_size:,} outputs, so the models probably have "
            "different tokenizers. To compare them, use tt_ext.teacher.VocabCheckedCheckpointer as the "
            "teacher_checkpointer. If you know that the rest is padding, cut the larger logits before the loss."
        )
    return min(student_vocab_size, teacher_vocab_size)


Loss = Callable[..., Tensor]

# Exact types: a subclass may compute anything.
_STOCK_FORWARD_KL = (stock.ForwardKLLoss, stock.ForwardKLWithChunkedOutputLoss)
_STOCK_REVERSE_KL = (stock.ReverseKLLoss, stock.ReverseKLWithChunkedOutputLoss)


class Objectives(NamedTuple):
    fast: Objective
    safe: Objective  # computes the same with plain autograd, for the guard's retry


def choose_objectives(
    class_loss: Loss, kd_loss: Loss, fastest: Callable[[Divergence], ChunkLoss]
) -> Objectives:
    distill_loss = _as_distill_loss(kd_loss)
    if distill_loss is None or not _is_plain_cross_entropy(class_loss):
        _report_unfused(kd_loss if distill_loss is None else class_loss)
        on_logits = LogitsObjective(class_loss, distill_loss or kd_loss)
        return Objectives(on_logits, on_logits)
    if distill_loss is not kd_loss or type(class_loss) is not nn.CrossEntropyLoss:
        logger.info(
            f"Loss: using the fused loss, which has the gradient of {_name(class_loss)} and {_name(kd_loss)}."
        )
    if type(kd_loss) in _STOCK_FORWARD_KL:
        logger.info("Loss: kd_loss is the true KL, so it is lower than torchtune's by the teacher's entropy.")
    divergence = distill_loss.divergence
    fused = FusedObjective(divergence, distill_loss.chunk_size, fastest(divergence))
    # Autograd holds several times as many copies of the logits, so the safe objective takes smaller chunks.
    safe = dataclasses.replace(
        fused,
        chunk_loss=reference.loss_and_gradient,
        cross_entropy=reference.cross_entropy_and_gradient,
        chunk_divisor=4,
    )
    return Objectives(fused, safe)


def fine_tuning_objectives(class_loss: Loss, chunk_size: int | None) -> Objectives:
    """For a run with no teacher."""
    if not _is_plain_cross_entropy(class_loss):
        _report_unfused(class_loss)
        on_logits = LogitsObjective(class_loss, None)
        return Objectives(on_logits, on_logits)
    fused = FusedObjective(Divergence(), DistillLoss(chunk_size=chunk_size).chunk_size)
    safe = dataclasses.replace(fused, cross_entropy=reference.cross_entropy_and_gradient, chunk_divisor=4)
    return Objectives(fused, safe)


def _report_unfused(loss: Loss) -> None:
    logger.info(f"Loss: {_name(loss)} has no fused form, so it gets the full logits, which take more memory.")


@dataclass(frozen=True)
class LogitsObjective:
    """Calls the components as torchtune does, on the supervised tokens. Each returns a mean per token."""

    class_loss: Loss
    kd_loss: Loss | None  # None in a run with no teacher

    def __call__(
        self,
        student: HiddenStates,
        teacher: TeacherOutput | list[Segment],
        targets: Tensor,
        weights: LossWeights,
    ) -> LossOutput:
        logits, segments = student.logits().float(), as_segments(teacher, targets)
        zero = logits.new_zeros((), dtype=torch.float64)
        # Many losses give NaN for no tokens.
        class_loss = (
            _call(self.class_loss, [logits], targets).double() * len(targets) if len(targets) else zero
        )
        kd_losses = [self._kd_loss(logits, each, targets) if each.length else zero for each in segments]
        terms = {"class_loss": class_loss, "kd_loss": sum(kd_losses, zero)}
        for segment, kd_loss in zip(segments, kd_losses, strict=True):
            terms |= segment.own_terms(kd_loss)
        # With no tokens, the sum of the logits is a zero that still reaches every trained weight.
        loss = weights.total(terms) if len(targets) else logits.sum()
        return LossOutput(loss, {name: term.detach() for name, term in terms.items()})

    def _kd_loss(self, logits: Tensor, segment: Segment, targets: Tensor) -> Tensor:
        assert not isinstance(segment.output, AlignedStates), "Set-up refuses these losses across tokenizers."
        if segment.output is None or self.kd_loss is None:
            return logits.new_zeros((), dtype=torch.float64)
        of_student = logits[segment.tokens]
        with torch.no_grad():
            of_teacher = teacher_logits(segment.output, of_student).float()
        both = [x[:, : segment.shared_vocab_size] for x in (of_student, of_teacher)]
        return _call(self.kd_loss, both, targets[segment.tokens]).double() * segment.length


def _call(loss: Loss, logits: list[Tensor], targets: Tensor) -> Tensor:
    chunks = getattr(loss, "num_output_chunks", 0)
    if not chunks:
        return loss(*logits, targets)
    return loss(*(list(x[None].chunk(chunks, dim=1)) for x in logits), targets[None])


def is_reverse_kl(kd_loss: Loss) -> bool:
    distill_loss = _as_distill_loss(kd_loss)
    return distill_loss is not None and distill_loss.divergence.name == "reverse_kl"


def _as_distill_loss(kd_loss: Loss) -> DistillLoss | None:
    if type(kd_loss) is DistillLoss:
        return kd_loss
    if type(kd_loss) in _STOCK_FORWARD_KL:
        return DistillLoss("forward_kl")
    return DistillLoss("reverse_kl") if type(kd_loss) in _STOCK_REVERSE_KL else None


def _is_plain_cross_entropy(loss: Loss) -> bool:
    if getattr(loss, "ignore_index", -1) >= 0:
        return False  # It ignores a real token id, which the fused loss would not.
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and loss.label_smoothing == 0 and loss.reduction == "mean"
    # Read from the class itself, since a subclass inherits the attribute but may compute anything.
    return type(loss) is stock.CEWithChunkedOutputLoss or vars(type(loss)).get(
        "is_plain_cross_entropy", False
    )


def _name(loss: Loss) -> str:
    return getattr(loss, "__name__", type(loss).__name__)

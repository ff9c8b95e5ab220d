"""The `kd_loss` component."""

import dataclasses
import math
import typing
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from tt_ext.errors import UserError, suggest
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import HiddenStates, LossWeights
from tt_ext.losses.reference import Divergence, DivergenceName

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

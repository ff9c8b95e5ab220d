"""What the training step gives a loss, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tt_ext.losses.alignment import Alignment

# A finite replacement for log(0). Its exp is still 0, but 0 times it is 0, whereas 0 times -inf is NaN.
LOG_ZERO = -1e30
_LOG_ODDS = 5.0  # of what is nearly certain. Reverse KL to a certainty would be infinite.


@dataclass(frozen=True)
class HiddenStates:
    """A model's output at the supervised tokens. The loss applies the head in chunks, to save memory."""

    hidden: Tensor  # [tokens, hidden_size]
    head: Callable[[Tensor], Tensor]  # [n, hidden_size] to new logits [n, vocab_size]
    trainable: Sequence[Tensor] = ()  # the head's parameters that need a gradient

    def logits(self, chunk: slice = slice(None)) -> Tensor:
        return self.head(self.hidden[chunk])


@dataclass(frozen=True)
class TopK:
    """A teacher's most likely tokens at each supervised token, and the total probability of the others."""

    ids: Tensor  # [tokens, k]
    log_probs: Tensor  # [tokens, k + 1], at `temperature`. The last column is the tail's.
    vocab_size: int
    temperature: float

    @classmethod
    def of(cls, logits: Tensor, k: int, temperature: float) -> "TopK":
        log_probs = (logits.float() / temperature).log_softmax(-1)
        top, ids = log_probs.topk(k)
        tail = log_probs.scatter_(1, ids, -torch.inf).logsumexp(-1, keepdim=True)
        return cls(
            ids.int(), torch.cat([top, tail], dim=1).clamp_(min=LOG_ZERO), logits.shape[1], temperature
        )

    def full_logits(self, student_logits: Tensor, chunk: slice) -> Tensor:
        """Logits over the full vocabulary. The tail's probability is split in proportion to the student's.

        Every divergence then equals, in value and gradient, the one over k + 1 outcomes.
        """
        ids, log_probs = self.ids[chunk].long(), self.log_probs[chunk]
        tail = student_logits.detach()[:, : self.vocab_size].float() / self.temperature
        tail.scatter_(1, ids, LOG_ZERO)
        tail += log_probs[:, -1:] - tail.logsumexp(-1, keepdim=True)
        return tail.scatter_(1, ids, log_probs[:, :-1]).mul_(self.temperature)


@dataclass(frozen=True)
class AnyEndToken:
    """A teacher that says whether a turn ends, and leaves it to the student with which token."""

    output: HiddenStates | TopK
    own: list[int]  # the tokens on which the student stops
    others: list[int]  # those on which only the teacher does. Nearly all of their probability goes to `own`.
    temperature: float

    def logits(self, student_logits: Tensor, chunk: slice) -> Tensor:
        """Their probability is split in proportion to the student's, so they count as one outcome."""
        logits = teacher_logits(self.output, student_logits, chunk)
        ids = self.own + self.others
        teacher, student = (x.detach()[:, ids].float() / self.temperature for x in (logits, student_logits))
        # Capped, or a student that prefers one of the others would never be moved off it.
        ceiling = student[:, : len(self.own)].logsumexp(-1, keepdim=True) - _LOG_ODDS
        student[:, len(self.own) :].clamp_(max=ceiling)
        split = teacher.logsumexp(-1, keepdim=True) + student.log_softmax(-1)
        logits[:, ids] = (split * self.temperature).to(logits.dtype)
        return logits


@dataclass(frozen=True)
class LabelledEnds:
    """A teacher that ends a turn wherever the labels do. It is for a teacher or a student that is a base model."""

    output: HiddenStates | TopK
    end_id: int
    targets: Tensor
    temperature: float

    def logits(self, student_logits: Tensor, chunk: slice) -> Tensor:
        logits = teacher_logits(self.output, student_logits, chunk)
        likely = ((logits / self.temperature).logsumexp(-1) + _LOG_ODDS) * self.temperature
        logits[:, self.end_id] = likely.where(self.targets[chunk] == self.end_id, logits[:, self.end_id])
        return logits


@dataclass(frozen=True)
class AlignedStates:
    """The output of a teacher with another tokenizer, which has supervised tokens of its own."""

    states: HiddenStates
    targets: Tensor  # the teacher's own next tokens, one for each of `states`
    alignment: Alignment

    def logits(self, positions: slice) -> Tensor:
        """At a `Span`'s teacher positions."""
        return self.states.head(self.states.hidden[self.alignment.terms.teacher_positions[positions]])


TeacherOutput = HiddenStates | TopK | AnyEndToken | LabelledEnds | AlignedStates | None
"""None if the run has no teacher."""


@dataclass(frozen=True)
class Segment:
    """One teacher's output, for consecutive supervised tokens of a batch."""

    output: TeacherOutput
    tokens: slice
    shared_vocab_size: int | None = None  # If set, the divergence is over only this many logits.
    name: str | None = None  # If set, its KD loss is also reported as a term of its own.
    flops: int = 0  # what the output costs in this process, with the head that the loss applies

    @property
    def length(self) -> int:
        return self.tokens.stop - self.tokens.start

    def own_terms(self, kd_loss: Tensor) -> dict[str, Tensor]:
        """For `mean_terms`. The count is a tensor, so that the ranks add it up with the losses."""
        if self.name is None:
            return {}
        return {f"kd_loss/{self.name}": kd_loss, f"tokens/{self.name}": torch.full_like(kd_loss, self.length)}


def as_segments(teacher: TeacherOutput | list[Segment], targets: Tensor) -> list[Segment]:
    return teacher if isinstance(teacher, list) else [Segment(teacher, slice(0, len(targets)))]


def teacher_logits(
    teacher: HiddenStates | TopK | AnyEndToken | LabelledEnds,
    student_logits: Tensor,
    chunk: slice = slice(None),
) -> Tensor:
    if isinstance(teacher, AnyEndToken | LabelledEnds):
        return teacher.logits(student_logits, chunk)
    return teacher.full_logits(student_logits, chunk) if isinstance(teacher, TopK) else teacher.logits(chunk)


class LossWeights(NamedTuple):
    """The factor of each term that is computed from the logits, for one supervised token."""

    class_loss: float
    kd_loss: float

    def total(self, terms: Mapping[str, Any]) -> Any:
        return weighted_sum(self._asdict(), terms)


class LossOutput(NamedTuple):
    loss: Tensor  # the weighted sum of the terms; call backward on it
    terms: dict[str, Tensor]  # by name, each summed over the supervised tokens: detached float64 scalars


def weighted_sum(weights: Mapping[str, float], terms: Mapping[str, Any]) -> Any:
    """Of floats or tensors. A term with no weight is only reported."""
    return sum(weight * terms[name] for name, weight in weights.items())


def mean_terms(sums: Mapping[str, float], tokens: float) -> dict[str, float]:
    """Each term's mean per token. `TERM/NAME` covers only `tokens/NAME` tokens, and is left out if that is 0."""
    means = {}
    for name, total in sums.items():
        kind, _, segment = name.partition("/")
        if count := sums[f"tokens/{segment}"] if segment else tokens:
            means[name] = round(total) if kind == "tokens" else total / count
    return means


ChunkResult = tuple[Tensor, Tensor, Tensor | None]
"""Each token's class loss and divergence, and the gradient with respect to the student's logits, if asked for."""


class Objective(Protocol):
    def __call__(
        self,
        student: HiddenStates,
        teacher: TeacherOutput | list[Segment],
        targets: Tensor,
        weights: LossWeights,
    ) -> LossOutput: ...

"""The small cache: the teacher's likeliest tokens, and the mass of all the others."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tt_ext.losses.objective import HiddenStates
from tt_ext.losses.reference import LOG_ZERO


def truncate(logits: Tensor, k: int, temperature: float) -> tuple[Tensor, Tensor]:
    """ids [n, k], and log-probabilities [n, k + 1] at the temperature, of which the last is the tail's."""
    log_p = (logits.float() / temperature).log_softmax(-1)
    top, ids = log_p.topk(k)
    tail = log_p.scatter_(1, ids, -torch.inf).logsumexp(-1, keepdim=True)
    return ids.int(), torch.cat([top, tail], dim=1).clamp_(min=LOG_ZERO)


@dataclass(frozen=True, kw_only=True)
class TopKReadout(HiddenStates):
    """`hidden` holds the log-probabilities.

    The tail's mass is spread in the student's own proportions. Every divergence then equals, in value and
    gradient, the one over k + 1 outcomes, so the loss needs no second form.
    """

    ids: Tensor
    width: int
    temperature: float
    head: None = field(default=None)  # type: ignore[assignment]

    def logits(self, rows: slice = slice(None), student: Tensor | None = None) -> Tensor:
        assert student is not None
        ids, log_p = self.ids[rows].long(), self.hidden[rows]
        tail = (student.detach()[:, : self.width].float() / self.temperature).scatter_(1, ids, LOG_ZERO)
        tail += log_p[:, -1:] - tail.logsumexp(-1, keepdim=True)
        return tail.scatter_(1, ids, log_p[:, :-1]).mul_(self.temperature)

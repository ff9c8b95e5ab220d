"""The divergences as they are defined, in plain autograd and in any precision."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.losses.objective import ChunkResult, LossWeights

DivergenceName = Literal["forward_kl", "reverse_kl", "jsd", "tvd"]

# Stands in for log(0): its exp is 0, and 0 times it is 0 where 0 times -inf is NaN.
LOG_ZERO = -1e30


@dataclass(frozen=True)
class Divergence:
    name: DivergenceName = "forward_kl"
    temperature: float = 1.0
    beta: float = 0.5  # jsd only, strictly between 0 and 1
    vocabulary: int | None = None  # compare only this many leading columns


def at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def divergence_by_row(student: Tensor, teacher: Tensor, divergence: Divergence) -> Tensor:
    """temperature**2 times the divergence between logits [rows, vocabulary]; returns [rows]."""
    temperature, beta = divergence.temperature, divergence.beta
    log_s, log_t = (
        (at_least_fp32(logits[:, : divergence.vocabulary]) / temperature).log_softmax(-1).clamp(min=LOG_ZERO)
        for logits in (student, teacher)
    )
    match divergence.name:
        case "forward_kl":
            value = _kl(log_t, log_s)
        case "reverse_kl":
            value = _kl(log_s, log_t)
        case "jsd":
            log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log(1 - beta))
            value = beta * _kl(log_t, log_m) + (1 - beta) * _kl(log_s, log_m)
        case "tvd":
            value = (log_s.exp() - log_t.exp()).abs().sum(-1) / 2
    return temperature**2 * value


def loss_and_gradient(
    student: Tensor, teacher: Tensor, targets: Tensor, divergence: Divergence, weights: LossWeights | None
) -> ChunkResult:
    """Cross-entropy and divergence by row, and the gradient of their weighted sum in the student's logits.

    With `weights` None there is no gradient. Every faster implementation has this signature.
    """
    with torch.set_grad_enabled(weights is not None):
        logits = at_least_fp32(student).detach().requires_grad_()
        class_rows = F.cross_entropy(logits, targets, reduction="none")
        kd_rows = divergence_by_row(logits, teacher, divergence)
        if weights is None:
            return class_rows, kd_rows, None
        (gradient,) = torch.autograd.grad(weights[0] * class_rows.sum() + weights[1] * kd_rows.sum(), logits)
    return class_rows.detach(), kd_rows.detach(), gradient


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)

"""The divergences as they are defined, in plain autograd and in any precision."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.losses.objective import LOG_ZERO, ChunkResult, LossWeights

DivergenceName = Literal["forward_kl", "reverse_kl", "jsd", "tvd"]


@dataclass(frozen=True)
class Divergence:
    name: DivergenceName = "forward_kl"
    temperature: float = 1.0
    beta: float = 0.5  # jsd only, strictly between 0 and 1
    shared_vocab_size: int | None = None  # Only this many leading logits are compared. None compares all.


def at_least_fp32(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def divergence_by_token(student: Tensor, teacher: Tensor, divergence: Divergence) -> Tensor:
    """temperature**2 times the divergence between logits [tokens, vocab_size]. Returns [tokens]."""
    temperature, beta = divergence.temperature, divergence.beta
    log_s, log_t = (
        (at_least_fp32(logits[:, : divergence.shared_vocab_size]) / temperature)
        .log_softmax(-1)
        .clamp(min=LOG_ZERO)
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
    """Each token's cross-entropy and divergence, and their weighted sum's gradient with respect to `student`.

    With `weights` None there is no gradient. Every faster implementation has this signature.
    """
    with torch.set_grad_enabled(weights is not None):
        logits = at_least_fp32(student).detach().requires_grad_()
        class_losses = F.cross_entropy(logits, targets, reduction="none")
        kd_losses = divergence_by_token(logits, teacher, divergence)
        if weights is None:
            return class_losses, kd_losses, None
        (gradient,) = torch.autograd.grad(
            weights[0] * class_losses.sum() + weights[1] * kd_losses.sum(), logits
        )
    return class_losses.detach(), kd_losses.detach(), gradient


def cross_entropy_and_gradient(student: Tensor, targets: Tensor, weights: LossWeights | None) -> ChunkResult:
    """As `loss_and_gradient`, for a run with no teacher. The divergence is 0."""
    with torch.set_grad_enabled(weights is not None):
        logits = at_least_fp32(student).detach().requires_grad_()
        losses = F.cross_entropy(logits, targets, reduction="none")
        gradient = None if weights is None else torch.autograd.grad(weights[0] * losses.sum(), logits)[0]
    return losses.detach(), torch.zeros_like(losses), gradient


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)

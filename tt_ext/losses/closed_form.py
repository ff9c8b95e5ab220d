"""The loss and its gradient for one chunk of logits, by formula and in place.

Below, s and t are the student's and the teacher's probabilities at the temperature.
"""

import torch
from torch import Tensor

from tt_ext.losses.objective import LOG_ZERO, ChunkResult, LossWeights
from tt_ext.losses.reference import Divergence, at_least_fp32

_BLOCK_VALUES = 2**19


def loss_and_gradient(
    student: Tensor, teacher: Tensor, targets: Tensor, divergence: Divergence, weights: LossWeights | None
) -> ChunkResult:
    """As `reference.loss_and_gradient`, but it may overwrite both sets of logits."""
    temperature, shared_vocab_size = divergence.temperature, divergence.shared_vocab_size or student.shape[1]
    student = at_least_fp32(student)
    # The common case needs one softmax of the student for both terms.
    shares_softmax = temperature == 1 and shared_vocab_size == student.shape[1]
    tempered = None if shares_softmax else _log_softmax_(student[:, :shared_vocab_size] / temperature)
    log_p = _log_softmax_(student)
    class_losses = -log_p.gather(1, targets[:, None])[:, 0]
    p = log_p.exp()
    log_s, s = (log_p, p) if tempered is None else (tempered, tempered.exp())
    log_t = at_least_fp32(teacher[:, :shared_vocab_size])
    log_t = _log_softmax_(log_t if temperature == 1 else log_t.div_(temperature))

    losses, grad_logits = _DIVERGENCES[divergence.name](
        s, log_s.clamp_(min=LOG_ZERO), log_t.clamp_(min=LOG_ZERO), divergence.beta
    )
    kd_losses = losses * temperature**2
    if weights is None:
        return class_losses, kd_losses, None
    class_weight, kd_weight = weights
    gradient = p.scatter_add_(1, targets[:, None], p.new_full((len(p), 1), -1.0)).mul_(class_weight)
    gradient[:, :shared_vocab_size].add_(grad_logits, alpha=kd_weight * temperature)
    return class_losses, kd_losses, gradient


def cross_entropy_and_gradient(student: Tensor, targets: Tensor, weights: LossWeights | None) -> ChunkResult:
    """As `reference.cross_entropy_and_gradient`, but it may overwrite the logits."""
    log_p = _log_softmax_(at_least_fp32(student))
    losses = -log_p.gather(1, targets[:, None])[:, 0]
    if weights is None:
        return losses, torch.zeros_like(losses), None
    gradient = log_p.exp_().scatter_add_(1, targets[:, None], log_p.new_full((len(log_p), 1), -1.0))
    return losses, torch.zeros_like(losses), gradient.mul_(weights.class_loss)


def by_blocks(
    student: Tensor, teacher: Tensor, targets: Tensor, divergence: Divergence, weights: LossWeights | None
) -> ChunkResult:
    """For the CPU: a few tokens at a time, so that they stay in its cache. The gradient replaces `student`."""
    size, terms = max(torch.get_num_threads(), _BLOCK_VALUES // student.shape[1]), []
    for student_block, teacher_block, target_block in zip(
        *(x.split(size) for x in (student, teacher, targets)), strict=True
    ):
        class_losses, kd_losses, gradient = loss_and_gradient(
            student_block, teacher_block, target_block, divergence, weights
        )
        terms.append((class_losses, kd_losses))
        if gradient is not None:
            student_block.copy_(gradient)
    class_losses, kd_losses = (torch.cat(term) for term in zip(*terms, strict=True))
    return class_losses, kd_losses, None if weights is None else student


def _log_softmax_(logits: Tensor) -> Tensor:
    if not logits.is_contiguous():
        return logits.log_softmax(-1)
    return torch.log_softmax(logits, -1, out=logits)


# Each returns the divergence for each token, and its gradient with respect to logits / temperature.
# It may overwrite log_s and log_t, but not s.


def _forward_kl(s: Tensor, log_s: Tensor, log_t: Tensor, _beta: float) -> tuple[Tensor, Tensor]:
    log_ratio = log_s.sub_(log_t)
    t = log_t.exp_()
    return -log_ratio.mul_(t).sum(-1), torch.sub(s, t, out=t)


def _reverse_kl(s: Tensor, log_s: Tensor, log_t: Tensor, _beta: float) -> tuple[Tensor, Tensor]:
    return _expectation(s, log_s.sub_(log_t))


def _jsd(s: Tensor, log_s: Tensor, log_t: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    t = log_t.exp()
    # Where the mixture underflows, s and t are 0 too, so any finite log will do.
    log_m = s.mul(1 - beta).add_(t, alpha=beta).clamp_(min=torch.finfo(s.dtype).tiny).log_()
    student_kl, grad_logits = _expectation(s, log_s.sub_(log_m))
    teacher_kl = -log_m.sub_(log_t).mul_(t).sum(-1)
    return beta * teacher_kl + (1 - beta) * student_kl, grad_logits.mul_(1 - beta)


def _tvd(s: Tensor, log_s: Tensor, log_t: Tensor, _beta: float) -> tuple[Tensor, Tensor]:
    gap = torch.sub(s, log_t.exp_(), out=log_t)
    losses = torch.abs(gap, out=log_s).sum(-1) / 2
    return losses, _expectation(s, gap.sign_().mul_(0.5))[1]


def _expectation(s: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of `values` under s, and its gradient through the softmax with `values` held fixed."""
    mean = values.mul_(s).sum(-1)
    return mean, values.addcmul_(s, mean[:, None], value=-1)


_DIVERGENCES = {"forward_kl": _forward_kl, "reverse_kl": _reverse_kl, "jsd": _jsd, "tvd": _tvd}

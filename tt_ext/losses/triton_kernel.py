"""Cross-entropy, a divergence and their gradient for a chunk of logits: one program for each token.

s and t are the student's and the teacher's probabilities at the temperature, over the shared vocabulary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

DIVERGENCES = ("forward_kl", "reverse_kl", "jsd", "tvd")
BLOCK = 4096
WARPS = 16

_FORWARD_KL = tl.constexpr(0)
_REVERSE_KL = tl.constexpr(1)
_JSD = tl.constexpr(2)
_LOG_ZERO = tl.constexpr(-1e30)


@triton.jit
def _load(logits: tl.tensor, offsets: tl.tensor, end: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """fp32 logits divided by the temperature. -inf, and offsets past `end`, become _LOG_ZERO. NaN stays NaN."""
    x = tl.load(logits + offsets, mask=offsets < end, other=0.0).to(tl.float32) / temperature
    return tl.where((offsets >= end) | (x < _LOG_ZERO), _LOG_ZERO, x)


@triton.jit
def _logsumexp(logits: tl.tensor, end: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Online log-sum-exp as two terms, the maximum and the log of the sum, so large logits lose no precision."""
    maximum = tl.full((), _LOG_ZERO, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, end, BLOCK):
        x = _load(logits, start + tl.arange(0, BLOCK), end, temperature)
        new_maximum = tl.maximum(maximum, tl.max(x, 0))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(x - new_maximum), 0)
        maximum = new_maximum
    return maximum, tl.log(total)


@triton.jit
def _terms(log_s: tl.tensor, log_t: tl.tensor, beta: tl.tensor, DIVERGENCE: tl.constexpr) -> tl.tuple:
    """Each vocabulary entry's term of the divergence, and its derivative with respect to s, up to a constant."""
    s, t = tl.exp(log_s), tl.exp(log_t)
    if DIVERGENCE == _REVERSE_KL:
        grad_s = log_s - log_t
        value = s * grad_s
    elif DIVERGENCE == _JSD:
        log_max = tl.maximum(log_s, log_t)
        log_m = log_max + tl.log(beta * tl.exp(log_t - log_max) + (1 - beta) * tl.exp(log_s - log_max))
        grad_s = (1 - beta) * (log_s - log_m)
        value = s * grad_s + beta * t * (log_t - log_m)
    else:
        grad_s = tl.where(s > t, 0.5, tl.where(s < t, -0.5, 0.0))
        value = (s - t) * grad_s
    return value, grad_s


@triton.jit
def distill_loss_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    targets: tl.tensor,
    class_losses: tl.tensor,
    kd_losses: tl.tensor,
    student_stride: tl.tensor,
    teacher_stride: tl.tensor,
    vocab_size: tl.tensor,
    shared_vocab_size: tl.tensor,
    temperature: tl.tensor,
    beta: tl.tensor,
    class_weight: tl.tensor,
    kd_weight: tl.tensor,
    DIVERGENCE: tl.constexpr,
    ONE_SOFTMAX: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    student += token * student_stride
    teacher += token * teacher_stride
    target = tl.load(targets + token)

    p_max, p_log_sum = _logsumexp(student, vocab_size, 1.0, BLOCK)
    if ONE_SOFTMAX:
        s_max, s_log_sum = p_max, p_log_sum
    else:
        s_max, s_log_sum = _logsumexp(student, shared_vocab_size, temperature, BLOCK)
    t_max, t_log_sum = _logsumexp(teacher, shared_vocab_size, temperature, BLOCK)
    tl.store(class_losses + token, p_log_sum - (tl.load(student + target).to(tl.float32) - p_max))

    values = tl.zeros((BLOCK,), tl.float32)
    mean_grad = tl.zeros((), tl.float32)
    if DIVERGENCE != _FORWARD_KL:  # The other divergences need an expectation under s, and so one more pass.
        weighted_grads = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, shared_vocab_size, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            log_s = _load(student, offsets, shared_vocab_size, temperature) - s_max - s_log_sum
            log_t = _load(teacher, offsets, shared_vocab_size, temperature) - t_max - t_log_sum
            value, grad_s = _terms(log_s, log_t, beta, DIVERGENCE)
            values += value
            weighted_grads += tl.exp(log_s) * grad_s
        mean_grad = tl.sum(weighted_grads, 0)

    tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
    if GRADIENT or DIVERGENCE == _FORWARD_KL:
        for start in range(0, vocab_size, BLOCK):
            offsets = start + tl.arange(0, BLOCK)
            log_s = _load(student, offsets, shared_vocab_size, temperature) - s_max - s_log_sum
            log_t = _load(teacher, offsets, shared_vocab_size, temperature) - t_max - t_log_sum
            s = tl.exp(log_s)
            if DIVERGENCE == _FORWARD_KL:
                t = tl.exp(log_t)
                values += t * (log_t - log_s)
                grad_logits = s - t
            else:
                _, grad_s = _terms(log_s, log_t, beta, DIVERGENCE)
                grad_logits = s * (grad_s - mean_grad)
            if GRADIENT:
                p = s if ONE_SOFTMAX else tl.exp(_load(student, offsets, vocab_size, 1.0) - p_max - p_log_sum)
                gradient = (
                    class_weight * tl.where(offsets == target, p - 1, p)
                    + kd_weight * temperature * grad_logits
                )
                tl.store(student + offsets, gradient, mask=offsets < vocab_size)
    tl.store(kd_losses + token, tl.sum(values, 0) * temperature * temperature)


def run(
    student: Tensor,
    teacher: Tensor,
    targets: Tensor,
    *,
    divergence: str,
    temperature: float,
    beta: float,
    shared_vocab_size: int,
    weights: tuple[float, float] | None,
) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy and divergence.

    With `weights`, the gradient of their weighted sum overwrites `student`. The last
    dimension of every tensor must be contiguous.
    """
    num_tokens, vocab_size = student.shape
    class_losses, kd_losses = (student.new_empty(num_tokens, dtype=torch.float32) for _ in range(2))
    class_weight, kd_weight = weights or (0.0, 0.0)
    distill_loss_kernel[(num_tokens,)](
        student,
        teacher,
        targets,
        class_losses,
        kd_losses,
        student_stride=student.stride(0),
        teacher_stride=teacher.stride(0),
        vocab_size=vocab_size,
        shared_vocab_size=shared_vocab_size,
        temperature=float(temperature),
        beta=float(beta),
        class_weight=float(class_weight),
        kd_weight=float(kd_weight),
        DIVERGENCE=DIVERGENCES.index(divergence),
        ONE_SOFTMAX=temperature == 1 and shared_vocab_size == vocab_size,
        GRADIENT=weights is not None,
        BLOCK=BLOCK,
        num_warps=WARPS,
        maxnreg=2**16 // (32 * WARPS),  # Otherwise ptxas spills registers to fit one more block.
    )
    return class_losses, kd_losses

"""Cross-entropy, a divergence and their gradient for a chunk of logits: one program for each row.

s and t are the student's and the teacher's probabilities at the temperature, over the first `width` columns.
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
def _load(row: tl.tensor, at: tl.tensor, end: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Tempered fp32 logits, with -inf and all past `end` as a finite stand-in. NaN stays NaN."""
    x = tl.load(row + at, mask=at < end, other=0.0).to(tl.float32) / temperature
    return tl.where((at >= end) | (x < _LOG_ZERO), _LOG_ZERO, x)


@triton.jit
def _normaliser(row: tl.tensor, end: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Online log-sum-exp. The largest logit and the rest stay apart, so large logits cost no digits."""
    top = tl.full((), _LOG_ZERO, tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, end, BLOCK):
        x = _load(row, start + tl.arange(0, BLOCK), end, temperature)
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 0)
        top = new_top
    return top, tl.log(total)


@triton.jit
def _terms(log_s: tl.tensor, log_t: tl.tensor, beta: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Each column's share of the divergence, and its derivative in s, up to a constant."""
    s, t = tl.exp(log_s), tl.exp(log_t)
    if KIND == _REVERSE_KL:
        pull = log_s - log_t
        value = s * pull
    elif KIND == _JSD:
        higher = tl.maximum(log_s, log_t)
        log_m = higher + tl.log(beta * tl.exp(log_t - higher) + (1 - beta) * tl.exp(log_s - higher))
        pull = (1 - beta) * (log_s - log_m)
        value = s * pull + beta * t * (log_t - log_m)
    else:
        pull = tl.where(s > t, 0.5, tl.where(s < t, -0.5, 0.0))
        value = (s - t) * pull
    return value, pull


@triton.jit
def distill_loss_kernel(
    student: tl.tensor,
    teacher: tl.tensor,
    targets: tl.tensor,
    class_rows: tl.tensor,
    kd_rows: tl.tensor,
    student_stride: tl.tensor,
    teacher_stride: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    temperature: tl.tensor,
    beta: tl.tensor,
    class_weight: tl.tensor,
    kd_weight: tl.tensor,
    KIND: tl.constexpr,
    ONE_SOFTMAX: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student += row * student_stride
    teacher += row * teacher_stride
    target = tl.load(targets + row)

    p_top, p_rest = _normaliser(student, columns, 1.0, BLOCK)
    if ONE_SOFTMAX:
        s_top, s_rest = p_top, p_rest
    else:
        s_top, s_rest = _normaliser(student, width, temperature, BLOCK)
    t_top, t_rest = _normaliser(teacher, width, temperature, BLOCK)
    tl.store(class_rows + row, p_rest - (tl.load(student + target).to(tl.float32) - p_top))

    values = tl.zeros((BLOCK,), tl.float32)
    mean_pull = tl.zeros((), tl.float32)
    if KIND != _FORWARD_KL:  # Their gradients need a mean under s, so they take one more pass.
        pulls = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, width, BLOCK):
            at = start + tl.arange(0, BLOCK)
            log_s = _load(student, at, width, temperature) - s_top - s_rest
            log_t = _load(teacher, at, width, temperature) - t_top - t_rest
            value, pull = _terms(log_s, log_t, beta, KIND)
            values += value
            pulls += tl.exp(log_s) * pull
        mean_pull = tl.sum(pulls, 0)

    tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
    if GRADIENT or KIND == _FORWARD_KL:
        for start in range(0, columns, BLOCK):
            at = start + tl.arange(0, BLOCK)
            log_s = _load(student, at, width, temperature) - s_top - s_rest
            log_t = _load(teacher, at, width, temperature) - t_top - t_rest
            s = tl.exp(log_s)
            if KIND == _FORWARD_KL:
                t = tl.exp(log_t)
                values += t * (log_t - log_s)
                grad_logits = s - t
            else:
                _, pull = _terms(log_s, log_t, beta, KIND)
                grad_logits = s * (pull - mean_pull)
            if GRADIENT:
                p = s if ONE_SOFTMAX else tl.exp(_load(student, at, columns, 1.0) - p_top - p_rest)
                gradient = (
                    class_weight * tl.where(at == target, p - 1, p) + kd_weight * temperature * grad_logits
                )
                tl.store(student + at, gradient, mask=at < columns)
    tl.store(kd_rows + row, tl.sum(values, 0) * temperature * temperature)


def run(
    student: Tensor,
    teacher: Tensor,
    targets: Tensor,
    *,
    divergence: str,
    temperature: float,
    beta: float,
    width: int,
    weights: tuple[float, float] | None,
) -> tuple[Tensor, Tensor]:
    """Both terms by row. With `weights`, the gradient of their weighted sum overwrites `student`.

    The last dimension of every tensor must be dense.
    """
    rows, columns = student.shape
    class_rows, kd_rows = (student.new_empty(rows, dtype=torch.float32) for _ in range(2))
    class_weight, kd_weight = weights or (0.0, 0.0)
    distill_loss_kernel[(rows,)](
        student,
        teacher,
        targets,
        class_rows,
        kd_rows,
        student_stride=student.stride(0),
        teacher_stride=teacher.stride(0),
        columns=columns,
        width=width,
        temperature=float(temperature),
        beta=float(beta),
        class_weight=float(class_weight),
        kd_weight=float(kd_weight),
        KIND=DIVERGENCES.index(divergence),
        ONE_SOFTMAX=temperature == 1 and width == columns,
        GRADIENT=weights is not None,
        BLOCK=BLOCK,
        num_warps=WARPS,
        maxnreg=2**16 // (32 * WARPS),  # Left to itself, ptxas spills a few to fit one more block.
    )
    return class_rows, kd_rows

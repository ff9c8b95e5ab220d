"""One comparison with float64 for every implementation of a chunk's loss."""

import torch
import torch.nn.functional as F

from support import oracle
from tt_ext.losses.reference import Divergence

NAMES = ("forward_kl", "reverse_kl", "jsd", "tvd")
WEIGHTS = (0.3, 0.7)


def random_logits(rows, widths, seed=0, scale=3.0):
    rng = torch.Generator().manual_seed(seed)
    student, teacher = (scale * torch.randn(rows, width, generator=rng) for width in widths)
    return student, teacher, torch.randint(min(widths), (rows,), generator=rng)


def assert_matches_float64(chunk_loss, student, teacher, targets, settings: Divergence, device="cpu"):
    logits, cut = student.double().requires_grad_(), settings.shared_vocab_size
    class_rows = F.cross_entropy(logits, targets, reduction="none")
    kd_rows = oracle.divergence(
        logits[:, :cut], teacher[:, :cut], settings.name, settings.temperature, settings.beta
    )
    (gradient,) = torch.autograd.grad(WEIGHTS[0] * class_rows.sum() + WEIGHTS[1] * kd_rows.sum(), logits)
    for weights in (WEIGHTS, None):
        inputs = (x.to(device, copy=True) for x in (student, teacher, targets))
        *rows, grad_logits = chunk_loss(*inputs, settings, weights)
        for found, expected in zip(rows, (class_rows, kd_rows), strict=True):
            torch.testing.assert_close(found.double().cpu(), expected, rtol=1e-5, atol=1e-5)
        if weights:
            rounding = max(2e-5, torch.finfo(grad_logits.dtype).eps)
            torch.testing.assert_close(grad_logits.double().cpu(), gradient, rtol=rounding, atol=3e-6)

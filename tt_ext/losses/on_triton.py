"""The Triton kernel as a chunk loss, used once it has matched the PyTorch path on this device."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from tt_ext.errors import first_line
from tt_ext.losses import closed_form
from tt_ext.losses.aligned import ChunkLoss
from tt_ext.losses.objective import ChunkResult, LossWeights
from tt_ext.losses.reference import Divergence
from tt_ext.runtime.logging import logger


def loss_and_gradient(
    student: Tensor, teacher: Tensor, targets: Tensor, divergence: Divergence, weights: LossWeights | None
) -> ChunkResult:
    """As `reference.loss_and_gradient`, but the gradient takes the place of the student's logits."""
    from tt_ext.losses import triton_kernel

    student, teacher, targets = (
        x if x.stride(-1) == 1 else x.contiguous() for x in (student, teacher, targets)
    )
    class_losses, kd_losses = triton_kernel.run(
        student,
        teacher,
        targets,
        divergence=divergence.name,
        temperature=divergence.temperature,
        beta=divergence.beta,
        shared_vocab_size=divergence.shared_vocab_size or student.shape[1],
        weights=weights,
    )
    return class_losses, kd_losses, None if weights is None else student


def fastest_chunk_loss(
    cases: Sequence[tuple[Divergence, torch.dtype]], vocab_size: int, device: torch.device
) -> ChunkLoss:
    """The fastest implementation that works on this device, for each divergence with its logits' dtype."""
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not is_interpreted:
        return closed_form.by_blocks
    try:
        failures = (_self_check(divergence, vocab_size, dtype, device) for divergence, dtype in cases)
        failure = next(filter(None, failures), None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # No Triton, no C compiler, an old driver: each has errors of its own.
        failure = first_line(error)
    if failure:
        logger.warning(
            f"the Triton loss kernel failed its self-check ({failure}), so the loss runs in PyTorch."
        )
        return closed_form.loss_and_gradient
    logger.info("Loss: the Triton kernel passed its self-check.")
    return loss_and_gradient


def _self_check(
    divergence: Divergence, vocab_size: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(2, 4, vocab_size, generator=generator)).to(device, dtype)
    targets = torch.randint(vocab_size, (4,), generator=generator).to(device)
    found, expected = (
        chunk_loss(logits[0].clone(), logits[1].clone(), targets, divergence, LossWeights(0.5, 0.5))
        for chunk_loss in (loss_and_gradient, closed_form.loss_and_gradient)
    )
    tolerances = (1e-4, 1e-4, max(1e-4, 2 * torch.finfo(dtype).eps))
    names = ("cross-entropy", "divergence", "gradient")
    for name, result, reference, tolerance in zip(names, found, expected, tolerances, strict=True):
        assert result is not None and reference is not None
        error = float((result.float() - reference).abs().max() / reference.abs().max())
        if not error <= tolerance:
            return f"its {name} is off by {error:.2g}"
    return None

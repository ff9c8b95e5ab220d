"""Checks of a tensor's values. Each makes the host wait for the device."""

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    # The extremes show any NaN or infinity, and need no mask of the tensor's size.
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def largest_magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0

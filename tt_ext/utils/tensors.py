"""Checks of a tensor's values. Each makes the host wait for the device."""

import torch
from torch import Tensor


def is_finite(tensor: Tensor) -> bool:
    # Any NaN or infinity shows in the min or max, which avoids allocating a full-size mask.
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def largest_magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0

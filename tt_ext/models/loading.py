"""Turns a checkpoint's tensor into a parameter's shard. The host only sends the stored bytes to the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.models.quantize import Quantizer
from tt_ext.runtime.device import is_finite

_BLOCK_VALUES = 2**23  # converted at a time, which keeps the temporaries under 256 MiB


class Devices(NamedTuple):
    compute: torch.device  # casts, checks and quantizes
    storage: torch.device  # holds the result: the CPU, if FSDP offloads it


def converted(
    stored: Tensor, target: torch.dtype | Quantizer, devices: Devices, source: str, name: str
) -> Tensor:
    """A copy of `stored`, cast or quantized. It refuses NaN and infinity, with one host sync.

    `source` and `name` are those of the checkpoint and of the tensor, for the error.
    """
    if isinstance(target, Quantizer):
        dtype, rows, width = torch.float32, stored.flatten(0, -2), target.packed_shape[-1]
        result = torch.empty(*stored.shape[:-1], width, dtype=dtype, device=devices.storage)
    else:
        dtype, rows, width = target, stored.reshape(-1, 1), 1
        result = torch.empty(stored.shape, dtype=dtype, device=devices.storage)
    result_rows = result.view(len(rows), width)
    count = max(1, _BLOCK_VALUES // rows.shape[1])
    extremes: list[Tensor] = []
    for start in range(0, len(rows), count):
        # Two steps, since a blocking `to(device, dtype)` casts on the host. CUDA has read pageable memory by the
        # time that a non-blocking copy returns.
        sent = rows[start : start + count].to(devices.compute, non_blocking=devices.compute.type == "cuda")
        block = sent.to(dtype)
        if dtype.is_floating_point:
            extremes += block.aminmax()
        result_rows[start : start + count] = target.pack(block) if isinstance(target, Quantizer) else block
    if extremes and not is_finite(torch.stack(extremes)):
        if is_finite(stored):
            raise UserError(f"{source}: {name} is too large for {dtype}. Use dtype=bf16 or fp32.")
        raise UserError(
            f"{source}: the tensor {name} holds NaN or infinity. "
            "Use an earlier checkpoint of this model, or download it again."
        )
    return result

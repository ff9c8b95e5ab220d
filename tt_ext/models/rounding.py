"""Stochastic rounding of trained fp32 weights to half precision: in exports, in the sampler and in training.

Training often moves each weight by less than half a bf16 step. Pretrained weights lie exactly on bf16 values, so
rounding to the nearest would remove that update from all of them. A random offset of up to half a step (a dither)
before the cast makes each weight right on average.
"""

import math
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from tt_ext.runtime import sharding

HALF_DTYPES = (torch.bfloat16, torch.float16)
_BLOCK_VALUES = 2**22  # Work on a large tensor is done in blocks, so that its temporaries stay small.


def round_stochastically(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """From fp32. Values that `dtype` holds stay as they are, and the result is the same on any device."""
    if dtype == torch.float32:
        return values
    result = torch.empty(values.shape, dtype=dtype, device=values.device)
    return _filled(result, _dithered_blocks(values, dtype, name))


def dither_(parameter: Tensor, dtype: torch.dtype, name: str) -> None:
    """Moves this rank's shard of an fp32 parameter by less than half a step of `dtype`."""
    shard = sharding.local(parameter)
    first = (sharding.local_rows(parameter).start or 0) * math.prod(parameter.shape[1:])
    _filled(shard, _dithered_blocks(shard, dtype, name, first))


def without_dither(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Undoes `dither_` on a whole master weight, which leaves the source's value plus the update."""
    result = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    return _filled(result, _dithered_blocks(values, dtype, name, sign=-1))


def _filled(result: Tensor, blocks: Iterator[tuple[slice, Tensor]]) -> Tensor:
    for place, block in blocks:
        result.view(-1)[place] = block
    return result


def _dithered_blocks(
    values: Tensor, dtype: torch.dtype, name: str, first: int = 0, sign: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Each offset depends only on `name` and on the position in the whole tensor, where `values` start at `first`."""
    flat, seed = values.flatten(), seed_of(name)
    for start in range(0, len(flat), _BLOCK_VALUES):
        place = slice(start, start + _BLOCK_VALUES)
        yield place, dithered(flat[place], dtype, _as_int32(seed + first + start), sign)


def seed_of(name: str) -> int:
    return _as_int32(xxhash.xxh32_intdigest(name.encode()))


def dithered(flat: Tensor, dtype: torch.dtype, seed: int | Tensor, sign: int = 1) -> Tensor:
    """In fp32. `seed` is an int32, and counts up by one for each value."""
    step = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # in units of fp32's last bit
    bits = _random_bits(seed, len(flat), flat.device)
    # Exactly half a step would be a tie, and could change a value that `dtype` holds.
    offsets = bits.bitwise_and_(step - 1).clamp_(min=1).sub_(step // 2)
    moved = flat.view(torch.int32).add(offsets, alpha=sign).view(torch.float32)
    # Next to the bits of zero and of infinity lie those of NaNs.
    size = flat.abs()
    return torch.where((size >= torch.finfo(torch.float32).tiny) & (size < torch.inf), moved, flat)


def _random_bits(first: int | Tensor, count: int, device: torch.device) -> Tensor:
    """MurmurHash3's finalizer of `count` consecutive integers. torch's generators differ between devices."""
    bits = torch.arange(count, dtype=torch.int32, device=device).add_(first)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        # The mask clears the copies of the sign bit that a signed shift brings in.
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(_as_int32(factor))
    return bits.bitwise_xor_(bits >> 16)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31

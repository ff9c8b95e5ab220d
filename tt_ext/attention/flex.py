"""Flex attention over documents, with given tiles and a bounded number of compiles."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.tiles import Options
from tt_ext.compat.pytorch import allow_recompiles

_BLOCK = 128
_SHORTEST = 512


class Flex(PackedAttention):
    """Computes in `dtype`, which the tiles were chosen for, whatever it is given."""

    def __init__(self, lengths: Sequence[int], dtype: torch.dtype, options: Options, autotune: bool) -> None:
        super().__init__(lengths)
        self.dtype, self.options, self.autotune = dtype, options, autotune
        self._masks: dict[int | None, BlockMask] = {}  # by window; the layers share them

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        if dropout:
            return super().attend(q, k, v, dropout, window)
        length = q.shape[2]
        padded = padded_length(length)
        if window not in self._masks:
            self._masks[window] = block_mask(self.lengths, padded, window, q.device)
        # Always a new tensor with the same strides, since other strides would compile again.
        inputs = [F.pad(x.to(self.dtype), (0, 0, 0, padded - length)).contiguous() for x in (q, k, v)]
        out = compiled_kernel(self.autotune)(*inputs, self._masks[window], self.options)
        return out[:, :, :length].to(v.dtype)


def padded_length(length: int) -> int:
    """A power of two, so that any mix of lengths needs only a few compiles. Padding sees only itself."""
    return max(_SHORTEST, 1 << (length - 1).bit_length())


def block_mask(lengths: Sequence[int], padded: int, window: int | None, device: torch.device) -> BlockMask:
    """From each query's first visible key. torch's own builder would evaluate every pair of tokens."""
    first = np.arange(padded, dtype=np.int32)
    first[: sum(lengths)] = np.repeat(np.cumsum(lengths) - lengths, lengths)
    if window is not None:
        first = np.maximum(first, np.arange(padded, dtype=np.int32) - window + 1)
    starts = np.arange(0, padded, _BLOCK)
    queries, keys = starts[:, None], starts[None]
    touched = (keys <= queries) & (keys + _BLOCK > first[queries])
    full = (keys < queries) & (keys >= first[queries + _BLOCK - 1])
    first_key = torch.from_numpy(first).to(device)

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[query]) & (key <= query)

    lists = [*_block_lists(touched & ~full), *_block_lists(full)]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_BLOCK, mask_mod=is_visible).to(device)  # type: ignore[misc, arg-type]


def _block_lists(blocks: np.ndarray) -> list[Tensor]:
    counts, columns = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return [torch.from_numpy(x.astype(np.int32))[None, None] for x in (counts, columns)]


def kernel(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, options: Options) -> Tensor:
    grouped = k.shape[1] != q.shape[1]
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options=options)  # type: ignore[call-overload]


@functools.cache
def compiled_kernel(autotune: bool) -> Callable[..., Tensor]:
    # Past its limit, torch runs flex unfused, in memory of length squared. `fullgraph` makes that an error.
    allow_recompiles(256)
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(kernel, dynamic=False, fullgraph=True, mode=mode)

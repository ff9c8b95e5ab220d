"""Flex attention over packed documents, with explicit tile sizes and a bounded number of recompiles."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.tiles import KernelOptions
from tt_ext.compat.pytorch import allow_recompiles

_BLOCK_SIZE = 128
_MIN_PADDED_LENGTH = 512


class FlexAttention(PackedAttention):
    """Casts its inputs to `dtype`, because the tile sizes in `options` were chosen for that dtype."""

    def __init__(
        self, lengths: Sequence[int], dtype: torch.dtype, options: KernelOptions, autotune: bool
    ) -> None:
        super().__init__(lengths)
        self.dtype, self.options, self.autotune = dtype, options, autotune
        self._masks: dict[int | None, BlockMask] = {}  # One for each window size, shared by all layers.

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        if dropout:  # flex_attention has no dropout, so fall back to SDPA.
            return super().attend(q, k, v, dropout, window)
        length = q.shape[2]
        padded = padded_length(length)
        if window not in self._masks:
            self._masks[window] = block_mask(self.lengths, padded, window, q.device)
        # Make the inputs contiguous, since different strides would trigger a recompile.
        inputs = [F.pad(x.to(self.dtype), (0, 0, 0, padded - length)).contiguous() for x in (q, k, v)]
        out = compiled_kernel(self.autotune)(*inputs, self._masks[window], self.options)
        return out[:, :, :length].to(v.dtype)


def padded_length(length: int) -> int:
    """The next power of two, so that any mix of lengths needs only a few compiles."""
    return max(_MIN_PADDED_LENGTH, 1 << (length - 1).bit_length())


def block_mask(lengths: Sequence[int], padded: int, window: int | None, device: torch.device) -> BlockMask:
    """Builds the mask from each query's first visible key. `create_block_mask` would test every token pair."""
    # A padding token's first visible key is itself, so it attends to nothing else.
    first = np.arange(padded, dtype=np.int32)
    first[: sum(lengths)] = np.repeat(np.cumsum(lengths) - lengths, lengths)
    if window is not None:
        first = np.maximum(first, np.arange(padded, dtype=np.int32) - window + 1)
    # Classify each pair of a query block and a key block. The kernel skips masking where all keys are visible.
    starts = np.arange(0, padded, _BLOCK_SIZE)
    queries, keys = starts[:, None], starts[None]
    any_visible = (keys <= queries) & (keys + _BLOCK_SIZE > first[queries])
    all_visible = (keys < queries) & (keys >= first[queries + _BLOCK_SIZE - 1])
    first_key = torch.from_numpy(first).to(device)

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[query]) & (key <= query)

    lists = [*_block_lists(any_visible & ~all_visible), *_block_lists(all_visible)]
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=_BLOCK_SIZE, mask_mod=is_visible).to(device)  # type: ignore[misc, arg-type]


def _block_lists(blocks: np.ndarray) -> list[Tensor]:
    """From a boolean [query blocks, key blocks] matrix to BlockMask's `kv_num_blocks` and `kv_indices`."""
    counts, columns = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return [torch.from_numpy(x.astype(np.int32))[None, None] for x in (counts, columns)]


def kernel(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, options: KernelOptions) -> Tensor:
    grouped = k.shape[1] != q.shape[1]
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped, kernel_options=options)  # type: ignore[call-overload]


@functools.cache
def compiled_kernel(autotune: bool) -> Callable[..., Tensor]:
    # Past the recompile limit, torch would run flex unfused, in quadratic memory. `fullgraph` raises instead.
    allow_recompiles(256)
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(kernel, dynamic=False, fullgraph=True, mode=mode)

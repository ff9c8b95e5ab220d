"""Flex attention over packed documents, with explicit tile sizes and a bounded number of recompiles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.scores import PLAIN, ScoreOptions, share_beside_sinks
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
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        # flex_attention has no dropout, and on the CPU it does not return the logsumexp that sinks need.
        if dropout or (scores.sinks is not None and not q.is_cuda):
            return super().attend(q, k, v, dropout, window, scores)
        length = q.shape[2]
        padded = padded_length(length)
        if window not in self._masks:
            self._masks[window] = block_mask(self.lengths, padded, window, q.device)
        # Make the inputs contiguous, since different strides would trigger a recompile.
        inputs = [F.pad(x.to(self.dtype), (0, 0, 0, padded - length)).contiguous() for x in (q, k, v)]
        out = compiled_kernel(self.autotune)(*inputs, self._masks[window], self.options, scores)
        return out[:, :, :length].to(v.dtype)

    def for_any_shape(self) -> PackedAttention:
        return PackedAttention(self.lengths)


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


def kernel(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, options: KernelOptions, scores: ScoreOptions = PLAIN
) -> Tensor:
    scale, soft_cap, sinks = scores
    settings: dict[str, Any] = {
        "block_mask": mask,
        "scale": scale,
        "enable_gqa": k.shape[1] != q.shape[1],
        "kernel_options": options,
    }
    if soft_cap is not None:
        settings["score_mod"] = lambda score, _batch, _head, _query, _key: (
            soft_cap * torch.tanh(score / soft_cap)
        )
    if sinks is None:
        return flex_attention(q, k, v, **settings)
    out, aux = flex_attention(q, k, v, return_aux=AuxRequest(lse=True), **settings)
    assert aux.lse is not None
    return (out * share_beside_sinks(aux.lse, sinks)).to(out.dtype)


@functools.cache
def compiled_kernel(autotune: bool) -> Callable[..., Tensor]:
    # Past the recompile limit, torch would run flex unfused, in quadratic memory. `fullgraph` raises instead.
    allow_recompiles(256)
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(kernel, dynamic=False, fullgraph=True, mode=mode)

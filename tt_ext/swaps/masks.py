"""Reads the documents back out of the masks that torchtune's collate function builds."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask


def document_lengths(mask: Any) -> list[int] | None:
    """Of all packs of the batch, in order. None for any mask but a causal one within documents."""
    if isinstance(mask, BlockMask):
        return _of_block_mask(mask)
    is_square = isinstance(mask, Tensor) and mask.dim() == 3 and mask.shape[1] == mask.shape[2]
    return _of_dense_mask(mask) if is_square and mask.dtype == torch.bool else None


def _of_block_mask(mask: BlockMask) -> list[int] | None:
    if "packed_block_causal_mask" not in getattr(mask.mask_mod, "__qualname__", ""):
        return None
    packs, places = (torch.arange(n, device=mask.kv_indices.device) for n in (mask.shape[0], mask.shape[-1]))
    return _lengths(mask.mask_mod(packs[:, None], packs[0], places[None, 1:], places[None, :-1]))


def _of_dense_mask(mask: Tensor) -> list[int] | None:
    lengths = _lengths(mask.diagonal(-1, 1, 2))
    if int(mask.count_nonzero()) != sum(n * (n + 1) // 2 for n in lengths):
        return None
    start = 0
    for length in lengths:
        pack, at = divmod(start, mask.shape[1])
        block = mask[pack, at : at + length, at : at + length]
        if not torch.equal(block, torch.ones_like(block).tril_()):
            return None
        start += length
    return lengths


def _lengths(sees_previous: Tensor) -> list[int]:
    """From [packs, length - 1]: does each token but the first see the one before it?"""
    starts = torch.nn.functional.pad(~sees_previous, (1, 0), value=True).flatten()
    places = starts.nonzero()[:, 0].tolist()
    return [end - start for start, end in zip(places, [*places[1:], len(starts)], strict=True)]

"""Causal attention within each document, with no mask over the row."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


class PackedAttention:
    """The layout of one row, passed to torchtune's layers as their `mask`.

    It also does the attending, so another back end is a subclass and the model has no branch for it.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)

    # Traced, this loop would compile anew for every set of lengths.
    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        """q: [b, heads, s, d]; k and v: [b, heads or kv_heads, s, d]; returns q's shape."""
        # One split has one cat as its backward; slices would each fill a whole row with zeros.
        pieces = zip(*(x.split(self.lengths, dim=2) for x in (q, k, v)), strict=True)
        outputs = [causal_attention(q, k, v, dropout, window).transpose(1, 2) for q, k, v in pieces]
        return torch.cat(outputs, dim=1).transpose(1, 2)


class SharedPrefix(PackedAttention):
    """For a row that holds its documents' common starts once. Only attention sees each document whole."""

    def __init__(self, by_document: PackedAttention, expand_index: Tensor, unique_index: Tensor) -> None:
        super().__init__(by_document.lengths)
        self.by_document, self.expand_index, self.unique_index = by_document, expand_index, unique_index

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        q, k, v = (_take(x, self.expand_index) for x in (q, k, v))
        return _take(self.by_document.attend(q, k, v, dropout, window), self.unique_index)


def _take(x: Tensor, expand_index: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(1, expand_index).transpose(1, 2)


AttentionFactory = Callable[[Sequence[int]], PackedAttention]
"""Makes a row's `mask` from its documents' lengths."""


def causal_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None) -> Tensor:
    length = q.shape[2]
    if window is None or length <= window:
        return sdpa(q, k, v, dropout, mask=None)
    # A sliding window, a block of queries at a time: the mask is at most window x 2 window.
    blocks = []
    for start in range(0, length, window):
        queries, keys = slice(start, start + window), slice(max(0, start - window + 1), start + window)
        positions = torch.arange(length, device=q.device)
        distance = positions[queries, None] - positions[None, keys]
        mask = (distance >= 0) & (distance < window)
        blocks.append(sdpa(q[:, :, queries], k[:, :, keys], v[:, :, keys], dropout, mask))
    return torch.cat(blocks, dim=2)


def sdpa(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    """Causal if there is no mask."""
    if k.shape[1] < q.shape[1] and q.is_cuda:
        # With grouped heads, a GPU that cannot run flash attention falls back to a length-squared product.
        k, v = repeat_key_heads(q, k, v)
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, enable_gqa=k.shape[1] < q.shape[1]
    )


def repeat_key_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """k and v, with a head for each of q's."""
    group = q.shape[1] // k.shape[1]
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

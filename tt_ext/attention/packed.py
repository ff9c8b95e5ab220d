"""Causal attention within each document of a packed sequence, without a dense mask."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tt_ext.attention.scores import PLAIN, ScoreOptions, explicit_attention

_EXPLICIT_QUERIES = 512


class PackedAttention:
    """The document lengths of one packed sequence, and the attention over them. Layers get it as their `mask`.

    This class runs causal SDPA on each document. Other back ends subclass it, so models need no code for them.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)

    # If it were traced, this loop would recompile for every new set of lengths.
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
        """q: [b, heads, s, d]; k and v: [b, heads or kv_heads, s, d]; returns q's shape."""
        # The backward of `split` is one `cat`. That of each slice would allocate a full-length tensor of zeros.
        documents = zip(*(x.split(self.lengths, dim=2) for x in (q, k, v)), strict=True)
        outputs = [
            causal_attention(q, k, v, dropout, window, scores).transpose(1, 2) for q, k, v in documents
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)

    def for_any_shape(self) -> "PackedAttention":
        """The same attention without a kernel that was chosen for one head_dim."""
        return self


class SharedPrefix(PackedAttention):
    """Attention for a sequence that stores a prefix only once, however many of its documents start with it.

    The rest of the model runs on the deduplicated tokens. Here `expand_index` restores each document in full,
    and `unique_index` picks the deduplicated tokens out of the result.
    """

    def __init__(self, by_document: PackedAttention, expand_index: Tensor, unique_index: Tensor) -> None:
        super().__init__(by_document.lengths)
        self.by_document, self.expand_index, self.unique_index = by_document, expand_index, unique_index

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
        q, k, v = (_select_tokens(x, self.expand_index) for x in (q, k, v))
        return _select_tokens(self.by_document.attend(q, k, v, dropout, window, scores), self.unique_index)

    def for_any_shape(self) -> PackedAttention:
        return SharedPrefix(self.by_document.for_any_shape(), self.expand_index, self.unique_index)


def _select_tokens(x: Tensor, index: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(1, index).transpose(1, 2)


AttentionFactory = Callable[[Sequence[int]], PackedAttention]
"""Builds a packed sequence's `PackedAttention` from its document lengths."""


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions = PLAIN
) -> Tensor:
    if not scores.fits_sdpa:
        return _explicit_in_blocks(q, k, v, dropout, window, scores)
    length = q.shape[2]
    if window is None or length <= window:
        return sdpa(q, k, v, dropout, None, scores.scale)
    # Sliding window: process `window` queries at a time, so that the mask is at most [window, 2 * window].
    blocks = []
    for start in range(0, length, window):
        queries, keys = slice(start, start + window), slice(max(0, start - window + 1), start + window)
        positions = torch.arange(length, device=q.device)
        distance = positions[queries, None] - positions[None, keys]
        mask = (distance >= 0) & (distance < window)
        blocks.append(sdpa(q[:, :, queries], k[:, :, keys], v[:, :, keys], dropout, mask, scores.scale))
    return torch.cat(blocks, dim=2)


def _explicit_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
) -> Tensor:
    """Each block's scores are computed again in the backward pass, so memory stays linear in the length."""
    length = q.shape[2]
    reach, positions = window or length, torch.arange(length, device=q.device)

    def attend_block(q: Tensor, k: Tensor, v: Tensor, queries: slice, keys: slice) -> Tensor:
        distance = positions[queries, None] - positions[None, keys]
        visible = (distance >= 0) & (distance < reach)
        return explicit_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, dropout, scores)

    blocks = []
    for start in range(0, length, _EXPLICIT_QUERIES):
        stop = start + _EXPLICIT_QUERIES
        inputs = (q, k, v, slice(start, stop), slice(max(0, start - reach + 1), stop))
        is_recorded = torch.is_grad_enabled()
        blocks.append(
            checkpoint(attend_block, *inputs, use_reentrant=False) if is_recorded else attend_block(*inputs)
        )
    return torch.cat(blocks, dim=2)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Causal if there is no mask."""
    if k.shape[1] < q.shape[1] and q.is_cuda:
        # With GQA, SDPA falls back to its quadratic-memory math kernel wherever flash attention cannot run.
        k, v = repeat_key_heads(q, k, v)
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=k.shape[1] < q.shape[1],
    )


def repeat_key_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeats the heads of k and v to match the number of query heads."""
    group = q.shape[1] // k.shape[1]
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

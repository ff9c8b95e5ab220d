"""Causal attention within each document of a packed sequence, without a dense mask."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tt_ext.attention.bounds import DocumentBounds
from tt_ext.attention.scores import PLAIN, ScoreOptions
from tt_ext.attention.sdpa import causal_attention, packed_sdpa


class PackedAttention:
    """The document lengths of one packed sequence, and the attention over them. Layers get it as their `mask`.

    This class runs causal SDPA on each document. Other back ends subclass it, so models need no code for them.
    `attend` is traced into a compiled layer's graph. There it must read `bounds`, and never `lengths`.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.bounds = DocumentBounds(lengths)

    def prepare(self, device: torch.device, window: int | None) -> None:
        """Builds what `attend` needs for this window. A model calls it outside its compiled layers."""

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
        return _sdpa_by_document(self, q, k, v, dropout, window, scores)

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        """As `attend`, but without a kernel that was chosen for one head_dim."""
        return self.attend(q, k, v, dropout, window, scores)


class KernelAttention(PackedAttention):
    """A back end whose kernel was probed for one dtype and head_dim. It casts its inputs to that dtype."""

    def __init__(self, lengths: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(lengths)
        self.dtype = dtype

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        return _sdpa_by_document(self, q, k, v, dropout, window, scores)


def _sdpa_by_document(
    packed: PackedAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    window: int | None,
    scores: ScoreOptions,
) -> Tensor:
    if torch.compiler.is_compiling():
        return packed_sdpa(q, k, v, packed.bounds.host_cu_seqlens, dropout, window, scores)
    # The backward of `split` is one `cat`. That of each slice would allocate a full-length tensor of zeros.
    documents = zip(*(x.split(packed.lengths, dim=2) for x in (q, k, v)), strict=True)
    outputs = [causal_attention(q, k, v, dropout, window, scores).transpose(1, 2) for q, k, v in documents]
    return torch.cat(outputs, dim=1).transpose(1, 2)


class SharedPrefix(PackedAttention):
    """Attention for a sequence that stores a prefix only once, however many of its documents start with it.

    The rest of the model runs on the deduplicated tokens. Here `expand_index` restores each document in full,
    and `unique_index` picks the deduplicated tokens out of the result.
    """

    def __init__(self, by_document: PackedAttention, expand_index: Tensor, unique_index: Tensor) -> None:
        super().__init__(by_document.lengths)
        self.by_document, self.expand_index, self.unique_index = by_document, expand_index, unique_index

    def prepare(self, device: torch.device, window: int | None) -> None:
        self.by_document.prepare(device, window)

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

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        q, k, v = (_select_tokens(x, self.expand_index) for x in (q, k, v))
        out = self.by_document.attend_any_shape(q, k, v, dropout, window, scores)
        return _select_tokens(out, self.unique_index)


def _select_tokens(x: Tensor, index: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(1, index).transpose(1, 2)


AttentionFactory = Callable[[Sequence[int]], PackedAttention]
"""Builds a packed sequence's `PackedAttention` from its document lengths."""

"""A KV cache that any model gets by taking it as its `mask`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.scores import PLAIN, ScoreOptions, explicit_attention


class KVCache(PackedAttention):
    """The first pass is a row of prompts. Each later one is a row of one new token for each of them."""

    def __init__(self, lengths: Sequence[int], room: int) -> None:
        super().__init__(lengths)
        self._capacity = max(lengths) + room
        self._caches: list[tuple[Tensor, Tensor]] = []  # by layer: [documents, kv_heads, capacity, d]
        self._layer = 0
        self.positions: Tensor | None = None  # of the new tokens

    def next_token(self, device: torch.device) -> Tensor:
        """Call it before each later pass. Returns the new tokens' positions."""
        self.positions = torch.tensor(self.lengths, device=device)
        self.lengths = [length + 1 for length in self.lengths]
        self._layer = 0
        return self.positions

    def keep(self, documents: list[int]) -> None:
        self.lengths = [self.lengths[number] for number in documents]
        self._caches = [(k[documents], v[documents]) for k, v in self._caches]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        if self.positions is None:
            self._caches.append((self._filled(k), self._filled(v)))
            return super().attend(q, k, v, dropout, window, scores)
        keys, values = self._caches[self._layer]
        self._layer += 1
        everyone, longest = torch.arange(len(self.lengths), device=q.device), max(self.lengths)
        keys[everyone, :, self.positions] = k[0].transpose(0, 1)
        values[everyone, :, self.positions] = v[0].transpose(0, 1)
        age = self.positions[:, None] - torch.arange(longest, device=q.device)
        visible = (age >= 0) & (age < (window or longest))
        if not scores.fits_sdpa:
            inputs = q.transpose(0, 2), keys[:, :, :longest], values[:, :, :longest], visible[:, None, None]
            return explicit_attention(*inputs, 0.0, scores).transpose(0, 2)
        # The query heads that share a key head stand where a sequence would, so no key is copied.
        queries = q[0].transpose(0, 1).unflatten(1, (k.shape[1], -1))
        out = F.scaled_dot_product_attention(
            queries, keys[:, :, :longest], values[:, :, :longest], visible[:, None, None], scale=scores.scale
        )
        return out.flatten(1, 2).transpose(0, 1)[None]

    def _filled(self, x: Tensor) -> Tensor:
        cache = x.new_zeros(len(self.lengths), x.shape[1], self._capacity, x.shape[3])
        for slot, piece in zip(cache, x[0].split(self.lengths, dim=1), strict=True):
            slot[:, : piece.shape[1]] = piece
        return cache

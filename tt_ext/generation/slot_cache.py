"""A preallocated KV cache with one slot for each running sequence, and the two kinds of attention that use it.

Any model that can pack documents gets the cache by taking one of these as its `PackedAttention`. Layers are identified
by the order in which they call `attend`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, attend_block, causal_attention, explicit_attention

_QUERY_BLOCK = 512  # queries that attend at once where a mask is needed


class LayerShape(NamedTuple):
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype


def bytes_per_token(shapes: Sequence[LayerShape]) -> int:
    return sum(2 * shape.num_kv_heads * shape.head_dim * shape.dtype.itemsize for shape in shapes)


class ShapeRecorder(PackedAttention):
    """Finds what each layer caches. A model's config does not tell, since its layers may differ."""

    def __init__(self, lengths: Sequence[int]) -> None:
        super().__init__(lengths)
        self.shapes: list[LayerShape] = []

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        self.shapes.append(LayerShape(v.shape[1], v.shape[3], v.dtype))
        return super().attend(q, k, v, dropout, window, scores)


class KVCache:
    def __init__(
        self, shapes: Sequence[LayerShape], num_slots: int, capacity: int, device: torch.device
    ) -> None:
        """`capacity` is the most tokens in one slot."""
        self.num_slots, self.capacity = num_slots, capacity
        # Each holds a layer's keys and values: [2, slots, kv_heads, capacity, head_dim].
        self.layers = [
            torch.zeros(2, num_slots, num_kv_heads, capacity, head_dim, dtype=dtype, device=device)
            for num_kv_heads, head_dim, dtype in shapes
        ]

    def move(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer[:, target] = layer[:, source]


class Prefill(NamedTuple):
    """A prompt that goes into `slot`. Its first `num_cached` tokens are copied from the slot `source`."""

    slot: int
    tokens: np.ndarray
    source: int = 0
    num_cached: int = 0


class PrefillAttention(PackedAttention):
    """For a packed sequence of prompts without their cached prefixes. A source may be an earlier one of them."""

    def __init__(self, cache: KVCache, prompts: Sequence[Prefill]) -> None:
        super().__init__([len(prompt.tokens) - prompt.num_cached for prompt in prompts])
        self._prompts, self._layers = prompts, iter(cache.layers)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        layer, outputs = next(self._layers), []
        queries, entries = (
            q.to(v.dtype).split(self.lengths, dim=2),
            torch.cat([k, v]).split(self.lengths, dim=2),
        )
        for (slot, tokens, source, start), query, new in zip(self._prompts, queries, entries, strict=True):
            own, end = layer[:, slot], len(tokens)
            if start and source != slot:
                own[:, :, :start] = layer[:, source, :, :start]
            own[:, :, start:end] = new
            # A mask does not hide a NaN that the slot's last sequence left behind.
            own[:, :, end:].zero_()
            keys, values = own[:, :, :end].split(1)
            outputs.append(_attend_to_end(query, keys, values, window, scores))
        return torch.cat(outputs, dim=2)


def _attend_to_end(q: Tensor, k: Tensor, v: Tensor, window: int | None, scores: ScoreOptions) -> Tensor:
    """Causal attention in which the queries are those of the last tokens."""
    start = k.shape[2] - q.shape[2]
    if start == 0:
        return causal_attention(q, k, v, 0.0, window, scores)
    outputs, end = [], start
    for block in q.split(_QUERY_BLOCK, dim=2):
        end += block.shape[2]
        outputs.append(attend_block(block, k[:, :, :end], v[:, :, :end], 0.0, window, scores))
    return torch.cat(outputs, dim=2)


class DecodeAttention(PackedAttention):
    """For one new token in each of the first slots. It reads no tensor's value, so a CUDA graph can replay it."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, width: int) -> None:
        """`slots` counts from 0. Their `positions` may change between passes, and stay below `width`."""
        super().__init__([1] * len(positions))
        self._cache, self._slots, self._positions, self._width = cache, slots, positions, width
        self.begin_pass()

    def begin_pass(self) -> None:
        self._layers = iter(self._cache.layers)
        self._masks: dict[tuple[int | None, torch.dtype], Tensor] = {}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        layer = next(self._layers)
        # Two index tensors with a slice between them put their dimension first: [slots, 2, kv_heads, head_dim].
        layer[:, self._slots, :, self._positions] = torch.cat([k, v]).to(v.dtype).permute(2, 0, 1, 3)
        keys, values = layer[:, : len(self._slots), :, : self._width]
        q = q.to(v.dtype).transpose(0, 2)
        if not scores.fits_sdpa:
            visible = self._mask(window, torch.bool)
            return explicit_attention(q, keys, values, visible, 0.0, scores).transpose(0, 2)
        # The query heads that share a key head stand where a sequence would, so no key is copied.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        mask = self._mask(window, q.dtype)
        out = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scores.scale)
        return out.reshape(q.shape).transpose(0, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[slots, 1, 1, width]. SDPA gets an additive mask, which it would otherwise build again in each layer."""
        if (window, dtype) not in self._masks:
            age = self._positions[:, None] - torch.arange(self._width, device=self._positions.device)
            mask = (age >= 0) & (age < (window or self._width))
            if dtype != torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
            self._masks[window, dtype] = mask[:, None, None]
        return self._masks[window, dtype]

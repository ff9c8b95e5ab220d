"""A preallocated KV cache with one slot for each running sequence, and the two kinds of attention that use it.

Any model that can pack documents gets the cache by taking one of these as its `PackedAttention`. Layers are identified
by the order in which they call `attend`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, attend_block, causal_attention, explicit_attention

_QUERY_BLOCK = 512  # queries that attend at once where a mask is needed
_CALL_BYTES = 2**17  # On a CPU, one more call of SDPA takes as long as reading this much of the cache.


class LayerShape(NamedTuple):
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    num_heads: int
    has_soft_cap: bool
    has_sinks: bool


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
        options = scores.soft_cap is not None, scores.sinks is not None
        self.shapes.append(LayerShape(v.shape[1], v.shape[3], v.dtype, q.shape[1], *options))
        return super().attend(q, k, v, dropout, window, scores)


class KVCache:
    def __init__(
        self, shapes: Sequence[LayerShape], num_slots: int, capacity: int, device: torch.device
    ) -> None:
        """`capacity` is the most tokens in one slot."""
        self.num_slots, self.capacity, self.device = num_slots, capacity, device
        # Each holds a layer's keys and values: [2, slots, kv_heads, capacity, head_dim].
        self.layers = [
            torch.zeros(2, num_slots, num_kv_heads, capacity, head_dim, dtype=dtype, device=device)
            for num_kv_heads, head_dim, dtype, *_ in shapes
        ]

    def move(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer[:, target] = layer[:, source]

    def indices(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).long().to(self.device)


def store(layer: Tensor, slots: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
    """k and v: [1, kv_heads, tokens, head_dim], with a slot and a position for each token."""
    # Two index tensors with a slice between them put their dimension first: [tokens, 2, kv_heads, head_dim].
    layer[:, slots, :, positions] = torch.cat([k, v]).to(layer.dtype).permute(2, 0, 1, 3)


class Copies(NamedTuple):
    """Tokens that go from one slot to the same position in another, all at once."""

    sources: Tensor
    targets: Tensor
    positions: Tensor

    @classmethod
    def of(cls, cache: KVCache, origins: Mapping[int, np.ndarray]) -> "Copies":
        """`origins` has, for some slots, the slot that each of its first tokens comes from."""
        columns = [np.zeros((3, 0), np.int64)]
        for slot, origin in origins.items():
            positions = np.flatnonzero(origin != slot)
            columns.append(np.stack([origin[positions], np.full(len(positions), slot), positions]))
        return cls(*cache.indices(np.concatenate(columns, axis=1)))

    def apply(self, layer: Tensor) -> None:
        if len(self.positions):
            layer[:, self.targets, :, self.positions] = layer[:, self.sources, :, self.positions]


class SlotAttention(PackedAttention):
    def __init__(self, cache: KVCache, lengths: Sequence[int]) -> None:
        super().__init__(lengths)
        self._cache = cache
        self.begin_pass()

    def begin_pass(self) -> None:
        """The next call of `attend` is that of the first layer."""
        self._layers = iter(self._cache.layers)


class Prefill(NamedTuple):
    """A prompt that goes into `slot`. Its first `num_cached` tokens are copied from the slot `source`."""

    slot: int
    tokens: np.ndarray
    source: int = 0
    num_cached: int = 0


def copy_old_prefixes(cache: KVCache, prompts: Sequence[Prefill]) -> list[Prefill]:
    """Copies the prefixes that earlier passes cached. A source is then its prompt's own slot, or an earlier prompt's.

    So the pass reads nothing that it overwrites, and can be run again.
    """
    origins, updated = {}, list[Prefill]()
    for prompt in prompts:
        if all(prompt.source != earlier.slot for earlier in updated):
            origins[prompt.slot] = np.full(prompt.num_cached, prompt.source)
            prompt = prompt._replace(source=prompt.slot)
        updated.append(prompt)
    copies = Copies.of(cache, origins)
    for layer in cache.layers:
        copies.apply(layer)
    return updated


class PrefillAttention(SlotAttention):
    """For a packed sequence of prompts without their cached prefixes, after `copy_old_prefixes`."""

    def __init__(self, cache: KVCache, prompts: Sequence[Prefill]) -> None:
        super().__init__(cache, [len(prompt.tokens) - prompt.num_cached for prompt in prompts])
        self._prompts = prompts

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


class SlotGroup(NamedTuple):
    """Consecutive slots that attend in one call. Their lengths, with the new token, are within these bounds."""

    slots: slice
    shortest: int
    longest: int


def groups_of_similar_length(cache: KVCache, lengths: Sequence[int]) -> list[SlotGroup]:
    """A group ends where reading past its slots' own lengths would cost more than another call."""
    most_padding = _CALL_BYTES // cache.layers[0][:, 0, :, 0].nbytes
    groups, first = [], 0
    for end in range(1, len(lengths) + 1):
        widened = lengths[first : end + 1]
        if end == len(lengths) or max(widened) * len(widened) - sum(widened) > most_padding:
            groups.append(SlotGroup(slice(first, end), min(lengths[first:end]), max(lengths[first:end])))
            first = end
    return groups


class DecodeAttention(SlotAttention):
    """For one new token in each of the first slots. It reads no tensor's value, so a CUDA graph can replay it."""

    def __init__(self, cache: KVCache, slots: Tensor, positions: Tensor, groups: Sequence[SlotGroup]) -> None:
        """`slots` counts from 0. Their `positions` may change between passes, within their groups' bounds."""
        super().__init__(cache, [1] * len(positions))
        self._slots, self._positions, self._groups = slots, positions, groups

    def begin_pass(self) -> None:
        super().begin_pass()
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
        layer, outputs = next(self._layers), []
        store(layer, self._slots, self._positions, k, v)
        q = q.to(v.dtype).transpose(0, 2)
        mask = self._mask(window, q.dtype if scores.fits_sdpa else torch.bool)
        # The query heads that share a key head stand where a sequence would, so no key is copied.
        grouped = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        for slots, shortest, longest in self._groups:
            seen = slice(max(0, shortest - (window or shortest)), longest)
            (keys, values), visible = layer[:, slots, :, seen], mask[slots, :, :, seen]
            if scores.fits_sdpa:
                outputs.append(
                    F.scaled_dot_product_attention(grouped[slots], keys, values, visible, scale=scores.scale)
                )
            else:
                outputs.append(explicit_attention(q[slots], keys, values, visible, 0.0, scores))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).reshape(q.shape).transpose(0, 2)

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[slots, 1, 1, width]. SDPA gets an additive mask, which it would otherwise build again in each layer."""
        if (window, dtype) not in self._masks:
            width = max(group.longest for group in self._groups)
            age = self._positions[:, None] - torch.arange(width, device=self._positions.device)
            mask = (age >= 0) & (age < (window or width))
            if dtype != torch.bool:
                mask = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
            self._masks[window, dtype] = mask[:, None, None]
        return self._masks[window, dtype]

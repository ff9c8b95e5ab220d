"""Attention over the KV cache by the Triton kernel, used once it has matched the PyTorch path on this device.

It takes a few launches a layer for any number of prompts, and reads only each slot's own length.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, without_cudnn_attention
from tt_ext.errors import first_line
from tt_ext.generation.slot_cache import (
    Copies,
    DecodeAttention,
    KVCache,
    LayerShape,
    Prefill,
    PrefillAttention,
    SlotAttention,
    SlotGroup,
    store,
)
from tt_ext.runtime.logging import logger

# In a decode step, so that a few long slots still keep all multiprocessors busy.
MIN_SPLIT, _MAX_SPLITS = 256, 16
_TILE_BYTES = 2**14  # A program holds five tiles, and the smallest shared memory since Ampere is 99 KiB.
_MIN_TILE, _MAX_TILE = 16, 64  # rows. `tl.dot` takes no fewer.
_TOLERANCE = 0.03  # of the norm of each head's output


class TritonAttention(SlotAttention):
    """`slots` and `positions` have an entry for each token. It reads no tensor's value on the host."""

    def __init__(self, cache: KVCache, lengths: Sequence[int], slots: Tensor, positions: Tensor) -> None:
        super().__init__(cache, lengths)
        self._slots, self._positions = slots, positions

    def _launch(
        self, q: Tensor, layer: Tensor, window: int | None, scores: ScoreOptions, starts: Tensor, tile: int
    ) -> Tensor:
        from tt_ext.generation import triton_kernel

        _, _, kv_heads, capacity, head_dim = layer.shape
        q = q[0].transpose(0, 1).to(layer.dtype).contiguous()
        out = parts = torch.empty_like(q)
        logsumexp, num_splits = None, self._num_splits(min(capacity, window or capacity))
        if num_splits > 1:
            parts = q.new_empty(*q.shape[:2], num_splits, head_dim, dtype=torch.float32)
            logsumexp = parts.new_empty(parts.shape[:3])
        dims = {"HEAD_DIM": head_dim, "BLOCK_DIM": _whole_tile(head_dim)}
        with torch.cuda.device_of(q):
            triton_kernel.attend_kernel[len(starts) - 1, kv_heads, num_splits](
                q,
                layer[0],
                layer[1],
                None if scores.sinks is None else scores.sinks.float(),
                parts,
                logsumexp,
                starts,
                self._slots,
                self._positions,
                capacity,
                min(capacity, window or capacity),
                MIN_SPLIT,
                float(head_dim**-0.5 if scores.scale is None else scores.scale),
                None if scores.soft_cap is None else float(scores.soft_cap),
                KV_HEADS=kv_heads,
                GROUP=q.shape[1] // kv_heads,
                BLOCK_QUERIES=tile,
                BLOCK_KEYS=_tile_rows(layer),
                num_stages=2,
                **dims,
            )
            if num_splits > 1:
                triton_kernel.combine_kernel[(q.shape[0] * q.shape[1],)](
                    parts, logsumexp, out, num_splits, BLOCK_SPLITS=_MAX_SPLITS, **dims
                )
        return out[None].transpose(1, 2)

    def _num_splits(self, most_keys: int) -> int:
        return 1


class TritonPrefill(TritonAttention):
    """As `PrefillAttention`, for all prompts at once."""

    def __init__(self, cache: KVCache, prompts: Sequence[Prefill]) -> None:
        lengths = [len(prompt.tokens) - prompt.num_cached for prompt in prompts]
        slots = np.repeat([prompt.slot for prompt in prompts], lengths)
        positions = np.concatenate([np.arange(prompt.num_cached, len(prompt.tokens)) for prompt in prompts])
        super().__init__(cache, lengths, cache.indices(slots), cache.indices(positions))
        # For each position of a prompt, the slot that has its keys before anything is copied in this pass.
        origins: dict[int, np.ndarray] = {}
        for slot, tokens, source, num_cached in prompts:
            origins[slot] = np.full(len(tokens), slot)
            if num_cached:
                origins[slot][:num_cached] = origins[source][:num_cached]
        self._copies = Copies.of(cache, origins)
        self._starts: dict[int, Tensor] = {}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        layer, group = next(self._layers), q.shape[1] // k.shape[1]
        store(layer, self._slots, self._positions, k, v)
        self._copies.apply(layer)
        tile = max(_tile_rows(layer), _whole_tile(group))
        if (tokens := tile // group) not in self._starts:
            ends = np.cumsum(self.lengths)
            starts = [np.arange(end - n, end, tokens) for end, n in zip(ends, self.lengths, strict=True)]
            self._starts[tokens] = self._cache.indices(np.concatenate([*starts, ends[-1:]]))
        return self._launch(q, layer, window, scores, self._starts[tokens], tile)


class TritonDecode(TritonAttention):
    """As `DecodeAttention`. `positions` may change between passes."""

    def __init__(self, cache: KVCache, positions: Tensor) -> None:
        self._starts = torch.arange(len(positions) + 1, device=positions.device)
        super().__init__(cache, [1] * len(positions), self._starts[:-1], positions)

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
        store(layer, self._slots, self._positions, k, v)
        return self._launch(q, layer, window, scores, self._starts, _whole_tile(q.shape[1] // k.shape[1]))

    def _num_splits(self, most_keys: int) -> int:
        return min(_MAX_SPLITS, -(-most_keys // MIN_SPLIT))


def _whole_tile(size: int) -> int:
    return max(_MIN_TILE, 1 << (size - 1).bit_length())


def _tile_rows(layer: Tensor) -> int:
    return max(_MIN_TILE, min(_MAX_TILE, _TILE_BYTES // (_whole_tile(layer.shape[-1]) * layer.itemsize)))


@functools.cache
def kernel_works(shapes: frozenset[LayerShape], device: torch.device) -> bool:
    """It warns once if not."""
    try:
        with torch.no_grad(), without_cudnn_attention():
            failure = next(filter(None, (_self_check(shape, device) for shape in shapes)), None)
    except torch.OutOfMemoryError:
        raise
    except (
        Exception
    ) as error:  # No Triton, no C compiler, too little shared memory: each has errors of its own.
        failure = first_line(error)
    if failure:
        logger.warning(
            f"the sampler's Triton attention kernel failed its self-check ({failure}), so it attends in PyTorch. "
            "That is exact, but slower."
        )
    return not failure


def _self_check(shape: LayerShape, device: torch.device) -> str | None:
    """Runs each variant of the kernel that such a layer can need: a prefill, and a step with and without splits."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, shape.dtype)

    def matches(*pair: PackedAttention, window: int | None) -> bool:
        heads = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        q, k, v = (random(1, count, sum(pair[0].lengths), shape.head_dim) for count in heads)
        found, expected = (each.attend(q, k, v, 0.0, window, scores).float() for each in pair)
        return bool(((found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)).all())

    sinks = random(shape.num_heads) if shape.has_sinks else None
    scores = ScoreOptions(None, 2.0 if shape.has_soft_cap else None, sinks)
    longest = MIN_SPLIT + 9
    ours, theirs = (KVCache([shape], 3, MIN_SPLIT + 16, device) for _ in range(2))
    theirs.layers[0].copy_(ours.layers[0].copy_(random(*ours.layers[0].shape)))
    prompts = [
        Prefill(2, np.zeros(longest), 2, longest - 3),
        Prefill(0, np.zeros(_MAX_TILE + 2)),
        Prefill(1, np.zeros(7), 0, 5),
    ]
    if not matches(TritonPrefill(ours, prompts), PrefillAttention(theirs, prompts), window=None):
        return "it differs on prompts"
    slots, positions = ours.indices(np.arange(3)), ours.indices(np.array([_MAX_TILE + 2, 7, longest]))
    for window in (None, 5):
        plain = DecodeAttention(theirs, slots, positions, [SlotGroup(slice(3), 1, theirs.capacity)])
        if not matches(TritonDecode(ours, positions), plain, window=window):
            return "it differs on a decode step"
    return None

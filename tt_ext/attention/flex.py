"""Flex attention over packed documents, with explicit tile sizes. One compiled kernel serves all lengths."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from tt_ext.attention.packed import BLOCK_SIZE, BlockTables, KernelAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, share_beside_sinks
from tt_ext.attention.tiles import KernelOptions
from tt_ext.runtime.torch_internals import allow_recompiles, compiling_for_any_length


class FlexAttention(KernelAttention):
    """In a compiled layer the kernel joins the layer's graph. Otherwise it is compiled on its own."""

    def __init__(
        self, lengths: Sequence[int], dtype: torch.dtype, options: KernelOptions, autotune: bool
    ) -> None:
        super().__init__(lengths, dtype)
        self.options, self.autotune = options, autotune
        self._tables: dict[int | None, BlockTables] = {}  # by window

    def prepare(self, device: torch.device, window: int | None) -> None:
        self.bounds = self.bounds.to(device)
        self._tables[window] = self.bounds.block_tables(window)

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
            return self.attend_any_shape(q, k, v, dropout, window, scores)
        inputs = q.to(self.dtype), k.to(self.dtype), v.to(self.dtype)
        window = _constant(window)
        # Max-autotune is a setting of a whole graph, so that kernel keeps a graph of its own.
        if torch.compiler.is_compiling() and window in self._tables and not self.autotune:
            return kernel(*inputs, self._tables[window], self.options, scores).to(v.dtype)
        return self._attend_in_own_graph(*inputs, window, scores).to(v.dtype)

    @torch.compiler.disable
    def _attend_in_own_graph(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        self.prepare(q.device, window)
        # Past the recompile limit, torch would run flex unfused, in quadratic memory; `fullgraph` raises instead.
        # torch's config is thread-local, so the limit is raised in whichever thread runs the kernel.
        allow_recompiles(256)
        with compiling_for_any_length():
            return compiled_kernel(self.autotune)(q, k, v, self._tables[window], self.options, scores)


def block_mask(tables: BlockTables, length: int) -> BlockMask:
    first_key = tables.first_key

    def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first_key[query]) & (key <= query)

    blocks: dict[str, Any] = tables.by_name
    return BlockMask((length, length), BLOCK_SIZE=(BLOCK_SIZE, BLOCK_SIZE), mask_mod=is_visible, **blocks)


def kernel(
    q: Tensor, k: Tensor, v: Tensor, tables: BlockTables, options: KernelOptions, scores: ScoreOptions = PLAIN
) -> Tensor:
    soft_cap, sinks = _constant(scores.soft_cap), scores.sinks
    options = {name: _constant(value) for name, value in options.items()}
    if "BACKEND" not in options:
        # Under 128 tokens torch would switch to its decoding kernel, for which the tiles were not probed.
        options["FORCE_USE_FLEX_ATTENTION"] = True
    settings: dict[str, Any] = {
        "block_mask": block_mask(tables, q.shape[2]),
        "scale": _constant(q.shape[-1]) ** -0.5 if scores.scale is None else _constant(scores.scale),
        "enable_gqa": _constant(k.shape[1]) != _constant(q.shape[1]),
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


def _constant(value: Any) -> Any:
    """With dynamic shapes torch.compile makes every number symbolic, but the kernel needs these as constants."""
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@functools.cache
def compiled_kernel(autotune: bool) -> Callable[..., Tensor]:
    mode = "max-autotune-no-cudagraphs" if autotune else None
    return torch.compile(kernel, dynamic=True, fullgraph=True, mode=mode)

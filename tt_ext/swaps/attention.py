"""Gives a stock recipe's model the attention that its device can run."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torchtune.modules import MultiHeadAttention

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.selection import Choice, choose
from tt_ext.compat.pytorch import allow_expanded_graph_outputs
from tt_ext.compat.tune import wrap_attention_call
from tt_ext.config import components
from tt_ext.config.schema import AttentionConfig
from tt_ext.config.validation import validate
from tt_ext.errors import UserError
from tt_ext.swaps.masks import document_lengths
from tt_ext.utils.logging import logger


def device_aware(
    builder: str,
    attention_backend: Literal["auto", "flex", "flex_autotune", "varlen", "sdpa"] = "auto",
    kernel_options: dict[str, Any] | None = None,
    **arguments: Any,
) -> nn.Module:
    """The builder's model, with packed attention chosen by a probe of this device. Only this model changes.

    Args:
        builder: the dotted path that `_component_` had.
        attention_backend: as `attention.backend` in our recipe.
        kernel_options: as `attention.kernel_options`.
        arguments: go to the builder.
    """
    settings = validate(AttentionConfig, {"backend": attention_backend, "kernel_options": kernel_options})
    model = components.instantiate("model", {"_component_": builder, **arguments})
    modules = [module for module in model.modules() if isinstance(module, MultiHeadAttention)]
    if not modules:
        raise UserError(
            f"{builder} has no MultiHeadAttention, so there is nothing to swap. Name it directly."
        )
    weight = next(model.parameters())
    device = weight.device
    if device.type == "meta":  # A distributed recipe has set this rank's GPU already.
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_available()
            else torch.device("cpu")
        )
    layouts: dict[AttentionSpec, _Layouts] = {}
    for module in modules:
        # torchtune repeats the key heads before it attends: a lone one as a view, where our graph breaks.
        if module.num_kv_heads == 1:
            allow_expanded_graph_outputs()
        heads = AttentionSpec(
            module.num_heads, module.num_heads, module.head_dim, weight.dtype, backward=True
        )
        if heads not in layouts:
            # In a thread, out of reach of the recipe's `with torch.device(...)`.
            with ThreadPoolExecutor(1) as thread:
                choice = thread.submit(_choose_on, device, heads, settings).result()
            logger.info(f"Attention for {builder}: {choice}.")
            layouts[heads] = _Layouts(choice.candidate.backend(heads.dtype))
        wrap_attention_call(module, partial(_PackedCall, layouts[heads]))
    return model


def _choose_on(device: torch.device, heads: AttentionSpec, settings: AttentionConfig) -> Choice:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return choose(heads, device, settings)


class _Layouts:
    """Reads each batch's mask once, for all layers."""

    def __init__(self, backend: AttentionFactory) -> None:
        self.backend = backend
        self._mask: Callable[[], Any] = lambda: None
        self._layout: PackedAttention | None = None

    def of(self, mask: Any) -> PackedAttention | None:
        tensor = mask.kv_indices if isinstance(mask, BlockMask) else mask
        if self._mask() is not tensor:
            lengths = document_lengths(mask)
            self._mask, self._layout = weakref.ref(tensor), self.backend(lengths) if lengths else None
        return self._layout


class _PackedCall:
    def __init__(self, layouts: _Layouts, stock_call: Callable[..., Tensor]) -> None:
        self.layouts, self.stock_call = layouts, stock_call

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool
    ) -> Tensor:
        out = None if mask is None else self._by_document(q, k, v, mask, dropout_p)
        return (
            self.stock_call(q, k, v, mask=mask, dropout_p=dropout_p, is_causal=is_causal)
            if out is None
            else out
        )

    @torch.compiler.disable
    def _by_document(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor | None:
        layout = self.layouts.of(mask)
        if layout is None or sum(layout.lengths) != q.shape[0] * q.shape[2]:
            return None
        # The batch's packs, end to end in one row.
        row = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
        return layout.attend(*row, dropout)[0].unflatten(1, (len(q), -1)).transpose(0, 1)  # type: ignore[call-arg]

"""Replaces the packed attention of a stock recipe's model by a back end that works on its device."""

import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torchtune.modules import MultiHeadAttention

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.attention.selection import Choice, choose
from tt_ext.config import components
from tt_ext.config.schema import AttentionBackend, AttentionConfig
from tt_ext.config.validation import validate
from tt_ext.errors import UserError
from tt_ext.runtime.logging import logger
from tt_ext.runtime.torch_internals import allow_expanded_graph_outputs
from tt_ext.runtime.torchtune_internals import wrap_attention_call


def device_aware(
    builder: str,
    attention_backend: AttentionBackend = "auto",
    kernel_options: dict[str, Any] | None = None,
    **arguments: Any,
) -> nn.Module:
    """Builds a torchtune model whose packed attention is chosen by probing this device. It patches no global.

    Args:
        builder: the dotted path of the model builder, which was the block's `_component_`.
        attention_backend: like `attention.backend` of `tt_ext/kd_distributed`.
        kernel_options: like its `attention.kernel_options`.
        arguments: passed to the builder.
    """
    settings = validate(AttentionConfig, {"backend": attention_backend, "kernel_options": kernel_options})
    model = components.instantiate("model", {"_component_": builder, **arguments})
    modules = [module for module in model.modules() if isinstance(module, MultiHeadAttention)]
    if not modules:
        raise UserError(
            f"{builder} has no MultiHeadAttention, so there is nothing to swap. Use it as _component_."
        )
    weight = next(model.parameters())
    device = weight.device
    if device.type == "meta":  # A distributed recipe has set this rank's GPU already.
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_available()
            else torch.device("cpu")
        )
    converters: dict[AttentionSpec, _MaskConverter] = {}
    for module in modules:
        # torchtune expands a single KV head as a zero-stride view, which our graph break makes a graph output.
        if module.num_kv_heads == 1:
            allow_expanded_graph_outputs()
        # torchtune has already repeated the KV heads when it calls attention, so there are `num_heads` of them.
        spec = AttentionSpec(module.num_heads, module.num_heads, module.head_dim, weight.dtype, backward=True)
        if spec not in converters:
            # Probe in a new thread, to escape the recipe's `with torch.device(...)`, which is thread-local.
            with ThreadPoolExecutor(1) as thread:
                choice = thread.submit(_choose_on, device, spec, settings).result()
            logger.info(f"Attention for {builder}: {choice}.")
            converters[spec] = _MaskConverter(choice.candidate.backend(spec.dtype))
        wrap_attention_call(module, partial(_PackedCall, converters[spec]))
    return model


def _choose_on(device: torch.device, spec: AttentionSpec, settings: AttentionConfig) -> Choice:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        # Stock recipes use flex, so it is kept wherever it works.
        return choose(spec, device, settings, by_timing=False)


class _MaskConverter:
    """Converts torchtune's mask to a `PackedAttention` once for each batch, and shares it among the layers."""

    def __init__(self, backend: AttentionFactory) -> None:
        self.backend = backend
        self._mask: Callable[[], Any] = lambda: None
        self._packed: PackedAttention | None = None

    def get(self, mask: Any) -> PackedAttention | None:
        tensor = mask.kv_indices if isinstance(mask, BlockMask) else mask
        if self._mask() is not tensor:
            lengths = _document_lengths(mask)
            self._mask, self._packed = weakref.ref(tensor), self.backend(lengths) if lengths else None
        return self._packed


class _PackedCall:
    """Replaces a module's attention call. It falls back to torchtune's for any mask but a packed causal one."""

    def __init__(self, converter: _MaskConverter, stock_call: Callable[..., Tensor]) -> None:
        self.converter, self.stock_call = converter, stock_call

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
        packed = self.converter.get(mask)
        if packed is None or sum(packed.lengths) != q.shape[0] * q.shape[2]:
            return None
        # Concatenate the batch into one sequence: [b, heads, s, d] to [1, heads, b * s, d].
        num_packs = len(q)
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
        with without_cudnn_attention():
            out = packed.attend(q, k, v, dropout)
        return out[0].unflatten(1, (num_packs, -1)).transpose(0, 1)


def _document_lengths(mask: Any) -> list[int] | None:
    """The document lengths of all packs in the batch, or None if the mask is not causal within documents."""
    if isinstance(mask, BlockMask):
        return _lengths_from_block_mask(mask)
    is_square = isinstance(mask, Tensor) and mask.dim() == 3 and mask.shape[1] == mask.shape[2]
    return _lengths_from_dense_mask(mask) if is_square and mask.dtype == torch.bool else None


def _lengths_from_block_mask(mask: BlockMask) -> list[int] | None:
    if "packed_block_causal_mask" not in getattr(mask.mask_mod, "__qualname__", ""):
        return None
    packs = torch.arange(mask.shape[0], device=mask.kv_indices.device)
    positions = torch.arange(mask.shape[-1], device=mask.kv_indices.device)
    return _lengths(mask.mask_mod(packs[:, None], packs[0], positions[None, 1:], positions[None, :-1]))


def _lengths_from_dense_mask(mask: Tensor) -> list[int] | None:
    lengths = _lengths(mask.diagonal(-1, 1, 2))
    # The lengths came from one diagonal, so check that the rest of the mask agrees with them.
    if int(mask.count_nonzero()) != sum(n * (n + 1) // 2 for n in lengths):
        return None
    start = 0
    for length in lengths:
        pack, offset = divmod(start, mask.shape[1])
        block = mask[pack, offset : offset + length, offset : offset + length]
        if not torch.equal(block, torch.ones_like(block).tril_()):
            return None
        start += length
    return lengths


def _lengths(sees_previous: Tensor) -> list[int]:
    """A document starts wherever a token does not attend to the previous one. Input: [packs, length - 1]."""
    starts = torch.nn.functional.pad(~sees_previous, (1, 0), value=True).flatten()
    offsets = starts.nonzero()[:, 0].tolist()
    return [end - start for start, end in zip(offsets, [*offsets[1:], len(starts)], strict=True)]

"""Our packed attention back ends, registered with transformers as one of its attention implementations.

A model builds its masks through `_mask` and hands each layer the one for its type. So every layer gets its
sliding window from the code that defines the model's own eager attention, however long that window is.
Whatever the back ends cannot do raises `CannotPack`, and the model then runs its documents unpacked.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import ScoreOptions

PACKED = "tt_ext_packed"

# Arguments of the model's forward pass that reach the attention function and do not concern it.
_UNRELATED = frozenset(
    {
        "cache_position",
        "logits_to_keep",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "use_cache",
    }
)

_running: ContextVar[tuple[PackedAttention, int, torch.device]] = ContextVar("running")


class CannotPack(Exception):
    pass


class PackedMask:
    """It is an argument of each layer, so activation checkpointing keeps it for the backward pass."""

    def __init__(self, attention: PackedAttention, head_dim: int, window: int | None) -> None:
        self.attention, self.head_dim, self.window = attention, head_dim, window

    def __getitem__(self, index: Any) -> "PackedMask":
        """Gemma 4 slices its masks to the queries that it keeps, which here are all of them."""
        if type(index) is not tuple or any(part not in (slice(None), slice(0, None)) for part in index):
            raise CannotPack("it builds its own attention mask")
        return self


@contextmanager
def attending_with(attention: PackedAttention, head_dim: int, device: torch.device) -> Iterator[None]:
    """`head_dim` is the one for which the back end was chosen."""
    token = _running.set((attention, head_dim, device))
    try:
        yield
    finally:
        _running.reset(token)


def _mask(*, config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> PackedMask:
    if use_vmap:  # transformers sets it for a mask with a pattern of the model's own.
        raise CannotPack("its attention mask has a pattern of its own")
    attention, head_dim, device = _running.get()
    attention.prepare(device, local_size)
    # Only documents that fit in one chunk are packed, and for those chunked attention is causal attention.
    return PackedMask(attention, head_dim, local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """query, key and value: [1, heads, s, d]; returns [1, s, heads, d]."""
    mask = attention_mask
    if not isinstance(mask, PackedMask):
        raise CannotPack("it builds its own attention mask")
    if unknown := [name for name, given in others.items() if given is not None and name not in _UNRELATED]:
        raise CannotPack(f"its attention takes `{unknown[0]}`")
    # With `not in`, torch 2.11's Dynamo finds a symbolic window unequal to itself.
    if is_causal is False or (sliding_window is not None and sliding_window != mask.window):
        raise CannotPack("its attention's arguments disagree with its mask")
    head_dim, value_dim = query.shape[-1], value.shape[-1]
    if value_dim > head_dim:
        raise CannotPack("its values are wider than its keys")
    if value_dim < head_dim:  # Multi-head latent attention. The kernels take one head_dim.
        value = F.pad(value, (0, head_dim - value_dim))
    # Under autocast, RoPE leaves queries and keys in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    # A kernel's tiles were checked for one head_dim, and some models have a second one in a few layers.
    attend = mask.attention.attend if head_dim == mask.head_dim else mask.attention.attend_any_shape
    out = attend(query, key, value, dropout, mask.window, ScoreOptions(scaling, softcap, s_aux))
    return out[..., :value_dim].transpose(1, 2).contiguous(), None


AttentionInterface.register(PACKED, _attend)
AttentionMaskInterface.register(PACKED, _mask)

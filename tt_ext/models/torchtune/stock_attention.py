"""Lets torchtune's own attention module take `PackedAttention` as its mask."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tt_ext.attention.packed import PackedAttention
from tt_ext.runtime.torchtune_internals import wrap_attention_call


class _PackedAttentionCall:
    def __init__(self, stock_call: Callable[..., Tensor]) -> None:
        self.stock_call = stock_call

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout_p: float, is_causal: bool
    ) -> Tensor:
        if isinstance(mask, PackedAttention):
            return mask.attend(q, k, v, dropout_p)
        return self.stock_call(q, k, v, mask=mask, dropout_p=dropout_p, is_causal=is_causal)


def accept_packed_attention(attention: nn.Module) -> None:
    """Changes this one module; any other mask works as before."""
    wrap_attention_call(attention, _PackedAttentionCall)

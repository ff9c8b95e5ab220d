"""torch's variable-length flash attention: prebuilt, so it needs no compiler."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tt_ext.attention.packed import PackedAttention, repeat_key_heads


class Varlen(PackedAttention):
    def __init__(self, lengths: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(lengths)
        self.dtype = dtype
        self._bounds: Tensor | None = None

    @torch.compiler.disable
    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None) -> Tensor:
        if dropout:
            return super().attend(q, k, v, dropout, window)
        if self._bounds is None:
            bounds = [0, *itertools.accumulate(self.lengths)]
            self._bounds = torch.tensor(bounds, dtype=torch.int32, device=q.device)
        if k.shape[1] < q.shape[1]:  # torch 2.11 takes no grouped heads here.
            k, v = repeat_key_heads(q, k, v)
        queries, keys, values = (x[0].transpose(0, 1).to(self.dtype) for x in (q, k, v))
        longest, reach = max(self.lengths), (-1 if window is None else window - 1, 0)
        out = varlen_attn(
            queries, keys, values, self._bounds, self._bounds, longest, longest, window_size=reach
        )
        return out.transpose(0, 1)[None].to(v.dtype)  # type: ignore[union-attr]

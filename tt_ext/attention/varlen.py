"""torch's variable-length flash attention. Its kernels are prebuilt, so it needs no compiler."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tt_ext.attention.packed import PackedAttention, repeat_key_heads
from tt_ext.attention.scores import PLAIN, ScoreOptions


class VarlenAttention(PackedAttention):
    def __init__(self, lengths: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(lengths)
        self.dtype = dtype
        self._cu_seqlens: Tensor | None = None

    @torch.compiler.disable
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        if dropout or not scores.fits_sdpa:  # varlen_attn has no dropout, soft cap or sinks.
            return super().attend(q, k, v, dropout, window, scores)
        if self._cu_seqlens is None:
            cu_seqlens = [0, *itertools.accumulate(self.lengths)]
            self._cu_seqlens = torch.tensor(cu_seqlens, dtype=torch.int32, device=q.device)
        if k.shape[1] < q.shape[1]:  # In torch 2.11, varlen_attn does not support GQA.
            k, v = repeat_key_heads(q, k, v)
        queries, keys, values = (x[0].transpose(0, 1).to(self.dtype) for x in (q, k, v))
        max_seqlen = max(self.lengths)
        # How many keys are visible to the left and to the right of a query; -1 is unlimited.
        window_size = (-1 if window is None else window - 1, 0)
        out = varlen_attn(
            queries,
            keys,
            values,
            self._cu_seqlens,
            self._cu_seqlens,
            max_seqlen,
            max_seqlen,
            scale=scores.scale,
            window_size=window_size,
        )
        return out.transpose(0, 1)[None].to(v.dtype)  # type: ignore[union-attr]

    def for_any_shape(self) -> PackedAttention:
        return PackedAttention(self.lengths)

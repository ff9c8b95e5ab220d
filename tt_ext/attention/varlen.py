"""torch's variable-length flash attention. Its kernels are prebuilt, so it needs no compiler."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tt_ext.attention.packed import KernelAttention
from tt_ext.attention.scores import PLAIN, ScoreOptions
from tt_ext.attention.sdpa import repeat_key_heads

SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # Not in torch 2.11.


class VarlenAttention(KernelAttention):
    def prepare(self, device: torch.device, window: int | None) -> None:
        self.bounds = self.bounds.to(device)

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
            return self.attend_any_shape(q, k, v, dropout, window, scores)
        if not torch.compiler.is_compiling():
            self.prepare(q.device, window)
        # The projections store their outputs by token, so these are views.
        queries, keys, values = (x.squeeze(0).transpose(0, 1).to(self.dtype).contiguous() for x in (q, k, v))
        return self.kernel(queries, keys, values, window, scores.scale)[None].transpose(1, 2).to(v.dtype)

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
        """q: [s, heads, d]; k and v: [s, heads or kv_heads, d]; returns q's shape."""
        # How many keys are visible to the left and to the right of a query; -1 is unlimited.
        settings: dict[str, Any] = {"window_size": (-1 if window is None else window - 1, 0)}
        if k.shape[1] < q.shape[1] and SUPPORTS_GQA:
            settings["enable_gqa"] = True
        elif k.shape[1] < q.shape[1]:
            k, v = repeat_key_heads(q, k, v)
        cu_seqlens, longest = self.bounds.cu_seqlens, self.bounds.max_seqlen
        return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, longest, longest, scale=scale, **settings)  # type: ignore[return-value]

"""Self-attention as transformers computes it, on torchtune's module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.modules import MultiHeadAttention

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import causal_attention, repeat_key_heads, sdpa
from tt_ext.runtime.torchtune_internals import attention_call


class Rope(nn.Module):
    """Rotates the two halves of a head, as Hugging Face weights expect, so no tensor is ever permuted."""

    frequency_bits: Tensor

    def __init__(self, frequencies: Sequence[float], attention_factor: float) -> None:
        super().__init__()
        self.attention_factor = attention_factor
        # Stored as integers, so that casting the model to bf16 cannot round them.
        bits = torch.tensor(frequencies, dtype=torch.float32, device="cpu").view(torch.int32)
        self.register_buffer("frequency_bits", bits, persistent=False)

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """q and k: [b, s, heads, d]; positions: [b, s] or [s]."""
        angles = positions[..., None, None].float() * self.frequency_bits.view(torch.float32)
        cos, sin = (
            (angles.cos() * self.attention_factor).to(q.dtype),
            (angles.sin() * self.attention_factor).to(q.dtype),
        )
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        half = q.shape[-1] // 2
        return torch.addcmul(q * cos, q.roll(half, -1), sin), torch.addcmul(k * cos, k.roll(half, -1), sin)


class SelfAttention(MultiHeadAttention):
    """Unlike torchtune's, it normalizes q and k before RoPE, has a sliding window, and does not repeat KV heads."""

    def __init__(self, *, window: int | None, **stock_arguments: Any) -> None:
        super().__init__(**stock_arguments)
        self.window = window

    def forward(
        self, x: Tensor, y: Tensor | None = None, *, mask: Any = None, input_pos: Tensor | None = None
    ) -> Tensor:
        """x: [b, s, hidden_size]. `mask` is `PackedAttention`, or anything that torchtune's module takes."""
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        positions = torch.arange(x.shape[1], device=x.device) if input_pos is None else input_pos
        q, k = self.pos_embeddings(q, k, positions)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        dropout = self.attn_dropout if self.training else 0.0
        if isinstance(mask, PackedAttention):
            out = mask.attend(q, k, v, dropout, self.window)
        else:
            out = self._attend_as_torchtune(q, k, v, mask, dropout)
        return self.output_proj(out.transpose(1, 2).flatten(2))

    def _attend_as_torchtune(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, dropout: float) -> Tensor:
        cache_size = 0
        if self.kv_cache is not None and self.cache_enabled:
            cache_size = self.kv_cache.size
            k, v = self.kv_cache.update(k, v)
        if mask is None:
            return causal_attention(q, k, v, dropout, self.window)
        if isinstance(mask, Tensor):
            if self.window is not None:
                key_positions = torch.arange(k.shape[2], device=q.device)
                mask = mask & (
                    key_positions[cache_size : cache_size + q.shape[2], None] - key_positions < self.window
                )
            return sdpa(q, k, v, dropout, mask[:, None])
        if self.window is not None and q.shape[2] > self.window:
            raise ValueError(
                f"A block mask ignores the sliding window: keep sequences within {self.window} tokens."
            )
        k, v = repeat_key_heads(q, k, v)
        return attention_call(self)(q, k, v, mask=mask, dropout_p=dropout, is_causal=False)

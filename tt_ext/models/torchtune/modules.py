"""The torchtune decoder for an architecture, and the modules in it that differ from torchtune's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtune.modules import (
    FeedForward,
    MultiHeadAttention,
    RMSNorm,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import causal_attention, repeat_key_heads, sdpa
from tt_ext.models.torchtune.architecture import Architecture
from tt_ext.runtime.torchtune_internals import attention_call, wrap_attention_call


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


class FusedRMSNorm(RMSNorm):
    """torchtune's upcasts only the input. Given a weight of another dtype, torch warns and skips its fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.scale.float(), self.eps).to(x.dtype)


def fuse_norms(decoder: nn.Module) -> None:
    """For a decoder that one of torchtune's own builders made."""
    for module in decoder.modules():
        if type(module) is RMSNorm:
            module.__class__ = FusedRMSNorm


class SwiGLU(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1(x), self.w3(x)
        if torch.compiler.is_compiling():
            return self.w2(F.silu(gate) * up)  # The compiler fuses and recomputes this itself.
        return self.w2(_SiluTimes.apply(gate, up))


class _SiluTimes(torch.autograd.Function):
    """silu(gate) * up. The backward pass recomputes the silu, so one activation fewer is kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad_output * up, gate), F.silu(gate).mul_(grad_output)


def build_decoder(architecture: Architecture) -> TransformerDecoder:
    def head_norm() -> nn.Module | None:
        return (
            FusedRMSNorm(architecture.head_dim, architecture.rms_norm_eps) if architecture.qk_norm else None
        )

    def layer(window: int | None) -> nn.Module:
        attention = SelfAttention(
            window=window,
            embed_dim=q_size,
            num_heads=architecture.num_attention_heads,
            num_kv_heads=architecture.num_key_value_heads,
            head_dim=architecture.head_dim,
            q_proj=nn.Linear(hidden_size, q_size, architecture.qkv_bias),
            k_proj=nn.Linear(hidden_size, kv_size, architecture.qkv_bias),
            v_proj=nn.Linear(hidden_size, kv_size, architecture.qkv_bias),
            output_proj=nn.Linear(q_size, hidden_size, architecture.output_bias),
            q_norm=head_norm(),
            k_norm=head_norm(),
            pos_embeddings=rope,
            max_seq_len=architecture.max_positions,
            attn_dropout=architecture.attention_dropout,
        )
        mlp = SwiGLU(
            gate_proj=nn.Linear(hidden_size, architecture.intermediate_size, architecture.mlp_bias),
            up_proj=nn.Linear(hidden_size, architecture.intermediate_size, architecture.mlp_bias),
            down_proj=nn.Linear(architecture.intermediate_size, hidden_size, architecture.mlp_bias),
            activation=nn.SiLU(),
        )
        return TransformerSelfAttentionLayer(
            attention,
            mlp,
            sa_norm=FusedRMSNorm(hidden_size, architecture.rms_norm_eps),
            mlp_norm=FusedRMSNorm(hidden_size, architecture.rms_norm_eps),
        )

    hidden_size, head_dim = architecture.hidden_size, architecture.head_dim
    q_size, kv_size = architecture.num_attention_heads * head_dim, architecture.num_key_value_heads * head_dim
    rope = Rope(architecture.rope_frequencies, architecture.rope_attention_factor)
    embeddings = nn.Embedding(architecture.vocab_size, hidden_size)
    return TransformerDecoder(
        tok_embeddings=embeddings,
        layers=[layer(window) for window in architecture.sliding_windows],
        max_seq_len=architecture.max_positions,
        num_heads=architecture.num_attention_heads,
        head_dim=architecture.head_dim,
        norm=FusedRMSNorm(hidden_size, architecture.rms_norm_eps),
        output=TiedLinear(embeddings)
        if architecture.tie_word_embeddings
        else nn.Linear(hidden_size, architecture.vocab_size, False),
    )

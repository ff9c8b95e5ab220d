"""torchtune modules for an architecture, with or without LoRA."""

from dataclasses import dataclass

from torch import nn
from torchtune.modules import (
    RMSNorm,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from tt_ext.models.torchtune.architecture import Architecture
from tt_ext.models.torchtune.layers import LeanLoRALinear, SwiGLU
from tt_ext.models.torchtune.self_attention import Rope, SelfAttention


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: frozenset[str]  # of q_proj, k_proj, v_proj, output_proj, mlp, output


def build_decoder(shape: Architecture, lora: Lora | None) -> TransformerDecoder:
    def linear(name: str, inputs: int, outputs: int, bias: bool) -> nn.Module:
        if lora is None or name not in lora.targets:
            return nn.Linear(inputs, outputs, bias)
        return LeanLoRALinear(inputs, outputs, lora.rank, lora.alpha, lora.dropout, bias)

    def head_norm() -> nn.Module | None:
        return RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def layer(window: int | None) -> nn.Module:
        attention = SelfAttention(
            window=window,
            embed_dim=queries,
            num_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            q_proj=linear("q_proj", width, queries, shape.qkv_bias),
            k_proj=linear("k_proj", width, keys, shape.qkv_bias),
            v_proj=linear("v_proj", width, keys, shape.qkv_bias),
            output_proj=linear("output_proj", queries, width, shape.output_bias),
            q_norm=head_norm(),
            k_norm=head_norm(),
            pos_embeddings=rope,
            max_seq_len=shape.context,
            attn_dropout=shape.attention_dropout,
        )
        mlp = SwiGLU(
            gate_proj=linear("mlp", width, shape.mlp_width, shape.mlp_bias),
            up_proj=linear("mlp", width, shape.mlp_width, shape.mlp_bias),
            down_proj=linear("mlp", shape.mlp_width, width, shape.mlp_bias),
            activation=nn.SiLU(),
        )
        return TransformerSelfAttentionLayer(
            attention, mlp, sa_norm=RMSNorm(width, shape.norm_eps), mlp_norm=RMSNorm(width, shape.norm_eps)
        )

    width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    rope = Rope(shape.rope_frequencies, shape.rope_gain)
    embeddings = nn.Embedding(shape.vocabulary, width)
    return TransformerDecoder(
        tok_embeddings=embeddings,
        layers=[layer(window) for window in shape.windows],
        max_seq_len=shape.context,
        num_heads=shape.heads,
        head_dim=shape.head_dim,
        norm=RMSNorm(width, shape.norm_eps),
        output=TiedLinear(embeddings) if shape.tied else linear("output", width, shape.vocabulary, False),
    )

"""torchtune modules for an architecture."""

from collections.abc import Collection

from torch import nn
from torchtune.modules import (
    RMSNorm,
    TiedLinear,
    TransformerDecoder,
    TransformerSelfAttentionLayer,
)

from tt_ext.models.torchtune.architecture import Architecture
from tt_ext.models.torchtune.layers import SwiGLU
from tt_ext.models.torchtune.self_attention import Rope, SelfAttention

_MODULES_OF_TARGET = {"mlp": ("w1", "w2", "w3")}


def lora_target_modules(decoder: TransformerDecoder, targets: Collection[str]) -> list[str]:
    """The names of the modules that `ModelSettings.lora_targets` stands for."""
    endings = {ending for target in targets for ending in _MODULES_OF_TARGET.get(target, (target,))}
    return [name for name, _ in decoder.named_modules() if name.rpartition(".")[2] in endings]


def build_decoder(shape: Architecture) -> TransformerDecoder:
    def head_norm() -> nn.Module | None:
        return RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else None

    def layer(window: int | None) -> nn.Module:
        attention = SelfAttention(
            window=window,
            embed_dim=queries,
            num_heads=shape.heads,
            num_kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            q_proj=nn.Linear(hidden_size, queries, shape.qkv_bias),
            k_proj=nn.Linear(hidden_size, keys, shape.qkv_bias),
            v_proj=nn.Linear(hidden_size, keys, shape.qkv_bias),
            output_proj=nn.Linear(queries, hidden_size, shape.output_bias),
            q_norm=head_norm(),
            k_norm=head_norm(),
            pos_embeddings=rope,
            max_seq_len=shape.max_positions,
            attn_dropout=shape.attention_dropout,
        )
        mlp = SwiGLU(
            gate_proj=nn.Linear(hidden_size, shape.intermediate_size, shape.mlp_bias),
            up_proj=nn.Linear(hidden_size, shape.intermediate_size, shape.mlp_bias),
            down_proj=nn.Linear(shape.intermediate_size, hidden_size, shape.mlp_bias),
            activation=nn.SiLU(),
        )
        return TransformerSelfAttentionLayer(
            attention,
            mlp,
            sa_norm=RMSNorm(hidden_size, shape.norm_eps),
            mlp_norm=RMSNorm(hidden_size, shape.norm_eps),
        )

    hidden_size, queries, keys = (
        shape.hidden_size,
        shape.heads * shape.head_dim,
        shape.kv_heads * shape.head_dim,
    )
    rope = Rope(shape.rope_frequencies, shape.rope_gain)
    embeddings = nn.Embedding(shape.vocab_size, hidden_size)
    return TransformerDecoder(
        tok_embeddings=embeddings,
        layers=[layer(window) for window in shape.windows],
        max_seq_len=shape.max_positions,
        num_heads=shape.heads,
        head_dim=shape.head_dim,
        norm=RMSNorm(hidden_size, shape.norm_eps),
        output=TiedLinear(embeddings) if shape.tied else nn.Linear(hidden_size, shape.vocab_size, False),
    )

"""torchtune modules for an architecture."""

from collections.abc import Collection

from torch import nn
from torchtune.modules import TiedLinear, TransformerDecoder, TransformerSelfAttentionLayer

from tt_ext.models.torchtune.architecture import Architecture
from tt_ext.models.torchtune.layers import FusedRMSNorm, SwiGLU
from tt_ext.models.torchtune.self_attention import Rope, SelfAttention

_MODULES_OF_TARGET = {"mlp": ("w1", "w2", "w3")}


def lora_target_modules(decoder: TransformerDecoder, targets: Collection[str]) -> list[str]:
    """The names of the modules that `ModelSettings.lora_targets` stands for."""
    endings = {ending for target in targets for ending in _MODULES_OF_TARGET.get(target, (target,))}
    return [name for name, _ in decoder.named_modules() if name.rpartition(".")[2] in endings]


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

"""Reads config.json for the families that run on torchtune's modules, and refuses by name what those cannot run."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tt_ext.errors import UserError, first_line
from tt_ext.runtime.files import read_json

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The other types choose their frequencies by sequence length, which is wrong for a pack of several documents.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_UNIMPLEMENTED = (
    "quantization_config",
    "dual_chunk_attention_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "llama_4_scaling",
    "rope_interleaved",
    "num_local_experts",
    "num_experts",
)
# Checkpoints store these keys, so they must never change.
_STORED_NAMES = {"sliding_windows": "sliding_window by layer"}
# The RoPE frequencies are left out, since their last bits vary by machine. `rope_parameters` defines them.
_NOT_IN_IDENTITY = (
    "max_positions",
    "attention_dropout",
    "rope_frequencies",
    "rope_attention_factor",
    "rope_parameters",
)


@dataclass(frozen=True)
class Architecture:
    """Where config.json has a name for a field, it has that name here."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    sliding_windows: tuple[int | None, ...]  # one for each layer; None is full attention
    max_positions: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool  # of the attention's output projection
    mlp_bias: bool
    qk_norm: bool
    attention_dropout: float
    rope_parameters: dict[str, Any]  # rope_theta, rope_type and that type's settings
    rope_frequencies: tuple[float, ...]
    rope_attention_factor: float  # YaRN multiplies cos and sin by it


def read_architecture(folder: Path, label: str) -> Architecture:
    if not (folder / "config.json").is_file():
        raise UserError(
            f"{label} has no config.json, so it is not a Hugging Face model folder. Check the path."
        )
    return architecture_of(read_json(folder / "config.json"), label)


def architecture_of(fields: dict[str, Any], label: str) -> Architecture:
    config = _parse(fields, label)
    family = config.model_type
    bias = family in ("llama", "qwen3") and config.attention_bias
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, attention_factor = _rope(config, head_dim)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=head_dim,
        sliding_windows=_sliding_windows(config),
        max_positions=context_length(config.max_position_embeddings, config.rope_parameters),
        rms_norm_eps=config.rms_norm_eps,
        tie_word_embeddings=config.tie_word_embeddings,
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        attention_dropout=config.attention_dropout,
        # `type` is an older spelling of rope_type, and partial_rotary_factor is 1 if it is there.
        rope_parameters={
            name: value
            for name, value in config.rope_parameters.items()
            if name not in ("type", "partial_rotary_factor")
        },
        rope_frequencies=frequencies,
        rope_attention_factor=attention_factor,
    )


def architecture_identity(architecture: Architecture) -> dict[str, Any]:
    """What a checkpoint records, because its tensors compute something else if any of it changes."""
    fields = asdict(architecture) | architecture.rope_parameters
    return {
        f"config.json: {_STORED_NAMES.get(name, name)}": list(value) if type(value) is tuple else value
        for name, value in fields.items()
        if name not in _NOT_IN_IDENTITY
    }


def context_length(max_position_embeddings: int, rope: dict[str, Any]) -> int:
    """Model cards extend the context by adding YaRN or dynamic RoPE, and leave `max_position_embeddings` as it is."""
    if rope.get("rope_type") not in ("yarn", "dynamic"):
        return max_position_embeddings
    original = rope.get("original_max_position_embeddings") or max_position_embeddings
    return max(max_position_embeddings, int(original * (rope.get("factor") or 1)))


def _parse(fields: dict[str, Any], label: str) -> Any:
    """transformers knows each family's defaults, and the older spellings of its fields."""
    from transformers import CONFIG_MAPPING  # Slow to import, and stock configs may never need it.

    def refuse(field: str, value: Any, supported: str) -> UserError:
        return UserError(
            f"{label}: config.json has {field} = {value!r}, which tt_ext does not implement. {supported}"
        )

    family = fields.get("model_type") if isinstance(fields, dict) else None
    if family not in FAMILIES:
        hint = (
            f"torchtune's modules run {', '.join(FAMILIES)}. For other families, use "
            "`tune run tt_ext/kd_distributed`, or a torchtune builder and checkpointer."
        )
        raise refuse("model_type", family, hint)
    if FAMILIES[family] not in (fields.get("architectures") or [FAMILIES[family]]):
        raise refuse("architectures", fields["architectures"], f"Use a {FAMILIES[family]} checkpoint.")
    for field in _UNIMPLEMENTED:
        if fields.get(field):
            raise refuse(field, fields[field], "Use a plain, unquantized checkpoint of this model.")
    try:
        config = CONFIG_MAPPING[family].from_dict(dict(fields))
    except Exception as error:  # Its validators raise types of their own.
        reason = " ".join(str(error).split()) or first_line(error)
        raise UserError(
            f"{label}: transformers refuses its config.json: {reason}. Restore the file."
        ) from error
    rope = config.rope_parameters
    if config.hidden_act not in ("silu", "swish"):
        raise refuse("hidden_act", config.hidden_act, "It implements silu.")
    if rope.get("rope_type") not in _ROPE_TYPES:
        raise refuse(
            "rope_scaling.rope_type", rope.get("rope_type"), f"It implements {', '.join(_ROPE_TYPES)}."
        )
    if (factor := rope.get("partial_rotary_factor", fields.get("partial_rotary_factor"))) not in (None, 1):
        raise refuse("partial_rotary_factor", factor, "It applies RoPE to all dimensions of a head.")
    if kinds := set(fields.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise refuse("layer_types", sorted(kinds), "It implements full and sliding attention.")
    if config.model_type == "mistral" and fields.get("layer_types"):
        raise refuse(
            "layer_types", fields["layer_types"][:4], "A Mistral model has one window for all layers."
        )
    return config


def _sliding_windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(
            config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types
        )
    return (config.sliding_window if config.model_type == "mistral" else None,) * config.num_hidden_layers


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    with torch.device("cpu"):
        if rope["rope_type"] == "default":
            frequencies, attention_factor = (
                1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim),
                1.0,
            )
        else:
            frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, "cpu")
    return tuple(frequencies.tolist()), float(attention_factor)

"""A tiny random checkpoint of any causal LM type, made by shrinking transformers' default config for it."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
import transformers

from tools.tiny_exceptions import EXCEPTIONS
from tt_ext.guard.toys import TOKENS, toy_tokenizer
from tt_ext.models.hf.architecture import auto_class

LAYERS = 4
MAX_PARAMETERS = 20_000_000  # A type that stays larger has a size that the rule below does not know.

# Each value, and the names that families give it. A field whose default is None is derived, and is left alone.
_NAMES_BY_VALUE = (
    (TOKENS, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd emb_dim embedding_size"),
    (
        32,
        "embedding_dim word_embed_proj_dim out_hidden_size text_hidden_size audio_hidden_size codebook_dim",
    ),
    (48, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff dim_ff d_inner"),
    (48, "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    (32, "projection_dim projector_hidden_size image_token_embed_dim"),
    (32, "input_embedding_size output_embedding_size lru_width"),
    (48, "mlp_only_intermediate_size feed_forward_size"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers"),
    (1, "encoder_layers num_encoder_layers depth"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    (8, "head_dim d_head dim_head kv_channels swa_head_dim hidden_size_per_layer_input"),
    (4, "rotary_dim"),
    (1024, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    # Shorter than the documents, so that a path which ignores the window gives other numbers.
    (12, "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size"),
    (12, "local_attention"),
    # Mixture of experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k zero_expert_num"),
    (16, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size"),
    (16, "shared_intermediate_size shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers"),
    # Latent and sparse attention
    (16, "kv_lora_rank q_lora_rank o_lora_rank hc_lowrank index_head_dim indexer_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    (16, "index_topk"),
    (2, "index_n_heads index_num_heads indexer_n_heads o_groups"),
    # Linear attention and state-space layers
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (8, "mamba_d_state state_size ssm_state_size mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim"),
    (16, "mamba_chunk_size chunk_size"),
    (1, "n_groups"),
)
_SIZES = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}

# Set wherever the field exists. At their defaults, which are often 1 or None, a path could ignore them unseen.
_NON_TRIVIAL = {
    "logit_scale": 0.7,
    "logits_scaling": 1.5,
    "lm_head_multiplier": 0.7,
    "output_multiplier": 0.7,
    "final_logit_softcapping": 2.0,
    "attn_logit_softcapping": 2.0,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.5,
    "query_pre_attn_scalar": 5,
    "is_decoder": True,  # BERT and its like attend in both directions without it.
}
_TEXT_PARTS = {"text_config", "thinker_config"}
_TOY_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def write_tiny(folder: Path, model_type: str, seed: int = 0, **fields: Any) -> Path:
    """Writes the checkpoint with the toy tokenizer. `fields` override those of the text model's config."""
    transformers.utils.logging.disable_progress_bar()
    config = tiny_config(model_type, **fields)
    with torch.device("meta"):
        num_params = sum(p.numel() for p in _new_model(config).parameters())
    if num_params > MAX_PARAMETERS:
        raise ValueError(f"it still has {num_params:,} parameters after shrinking")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = _new_model(config)
        _randomize(model)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def tiny_config(model_type: str, **fields: Any) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrunk_fields(config_class(), fields))


_tokenizer = functools.cache(toy_tokenizer)


def _new_model(config: Any) -> Any:
    """A multimodal config gives the whole model, so that the checkpoint has the layout of a published one."""
    is_multimodal = getattr(config, "vision_config", None) is not None
    if is_multimodal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_config(config)
    return auto_class(config.model_type).from_config(config)


def _shrunk_fields(default: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    stored = default.to_dict()
    names = [field.name for field in dataclasses.fields(default)]
    values = {name: stored.get(default.attribute_map.get(name, name)) for name in names}
    fields: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and isinstance(
            part := getattr(default, name), transformers.PreTrainedConfig
        ):
            fields[name] = type(part)(**_shrunk_fields(part, overrides if name in _TEXT_PARTS else {}))
        elif name in _NON_TRIVIAL:
            fields[name] = _NON_TRIVIAL[name]
        elif name in _SIZES and type(value) is int and value > 0:
            fields[name] = _SIZES[name]
        elif name in _TOY_TOKEN_IDS and value is not None:
            fields[name] = _TOY_TOKEN_IDS[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= TOKENS:
            fields[name] = TOKENS - 1
        elif "drop" in name and isinstance(value, float):
            fields[name] = 0.0
    if (
        "kv_lora_rank" in fields and "num_key_value_heads" in fields
    ):  # Latent attention has no grouped queries.
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    fields |= _per_layer_lists(values, default)
    for name, value in EXCEPTIONS.get(default.model_type, {}).items():
        fields[name] = copy.deepcopy(value)  # Configs change their arguments in place.
    return fields if fields.keys() & _TEXT_PARTS else fields | overrides


def _per_layer_lists(values: dict[str, Any], default: Any) -> dict[str, list[Any]]:
    """Shortens `layer_types` and its like, keeping the first layer, the last, and one of each kind."""
    count = getattr(default, "num_hidden_layers", 0)
    lists = {name: x for name, x in values.items() if isinstance(x, list) and len(x) == count >= LAYERS}
    lists = {name: x for name, x in lists.items() if x != list(range(count))}  # Those are layers' numbers.
    if not lists:
        return {}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    by_priority = [count - 1, *(kinds.index(kind) for kind in kinds), *range(count)]
    kept = sorted(list(dict.fromkeys(by_priority))[:LAYERS])
    return {name: [x[layer] for layer in kept] for name, x in lists.items()}


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Default initial values make attention almost uniform, norms 1 and biases 0, all of which hide mistakes."""
    for parameter in model.parameters():
        if parameter.requires_grad:  # The others are fixed tables, such as sinusoidal positions.
            parameter.add_((0.2 if parameter.dim() <= 1 else 0.1) * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            buffer.add_(0.1 * torch.randn_like(buffer))

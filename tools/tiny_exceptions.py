"""The config fields that the general shrinking rule of tiny_checkpoints.py gets wrong, by model type."""

from typing import Any

_GEMMA4_VISION = {
    "model_type": "gemma4_vision",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "position_embedding_size": 16,
}

EXCEPTIONS: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "gemma4_text": {
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "siglip_vision_model": {"image_size": 32},
    "gemma3": {"mm_tokens_per_image": 4},
}

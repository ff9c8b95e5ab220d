"""The config fields that the general shrinking rule of tiny_checkpoints.py gets wrong, by model type."""

from typing import Any

_ALTERNATING = ["sliding_attention", "full_attention"] * 2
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
_BLT_PART = {"hidden_size_global": 32, "num_hidden_layers": 1}
_QWEN4_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}


def _mrope(*sections: int, **others: Any) -> dict[str, Any]:
    """The default sections are for a head of 128."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


_MROPE_TYPES = (
    "cosmos3_edge_text glm4v_text glm_ocr_text hy_v4_vl_text paddleocr_vl_text qwen2_5_omni_text "
    "qwen2_5_vl_text qwen2_vl_text qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text"
)
_SPARSE_AFTER_FIRST = ["dense", "sparse", "sparse", "sparse"]

EXCEPTIONS: dict[str, dict[str, Any]] = {
    # The default config lacks a value that the model needs.
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 16, "moe_top_k": 2, "moe_loss_weight": 1e-9},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _QWEN4_INDEXER,
    "chameleon": {"vocabulary_map": {"<image>": 399}},
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": _SPARSE_AFTER_FIRST},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "qformer_config": None},
    "hunyuan_vl_text": {"head_dim": 8, **_mrope(1, 1, 1, 1)},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 16},
    "step3p5": {"sliding_window": 12},
    "xmod": {"default_language": "en_XX"},
    # The default config lacks a part that published checkpoints have.
    "bamba": {"attn_layer_indices": [1, 3]},
    "gemma4": {"vision_config": _GEMMA4_VISION},
    "gemma4_text": {"global_head_dim": 16, "num_kv_shared_layers": 2, "layer_types": _ALTERNATING},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    # Sizes that must agree with each other.
    **{name: _mrope(1, 1, 2) for name in _MROPE_TYPES.split()},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16], **_mrope(1, 1, 2)},
    "glm4v_moe_text": _mrope(1, 1, 2, partial_rotary_factor=1.0),
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "dots3_note_audio_encoder": {
        "adapter_input_size": 32,
        "adapter_out_dim": 32,
        "downsample_hidden_size": 8,
    },
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": {
        "intermediate_size": 48,
        "num_kv_shared_layers": 2,
        "layer_types": _ALTERNATING,
        "laurel_rank": 4,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {
        "head_dim": 16,
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "kv_source_layers": None,
    },
    "mamba2": {"num_heads": 8},
    "siglip_vision_model": {"image_size": 32},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    # Its scales are divided by initializer_range. With the default, our noise would amplify rounding errors.
    "dory": {"initializer_range": 1.0, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    # In training its router draws among nearly tied experts, which no reference could reproduce.
    "phimoe": {"router_jitter_noise": 0.0},
    # Large parts that only this type has.
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": _BLT_PART,
    "blt_local_encoder": _BLT_PART,
    "granite_speech_encoder": {"hidden_dim": 32, "dim_head": 8},
    "granite_speech_plus_encoder": {"hidden_dim": 32, "dim_head": 8},
    "janus_vqgan": {"num_embeddings": 16, "base_channels": 32, "latent_channels": 32},
    "chameleon_vqgan": {"base_channels": 32, "latent_channels": 32},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen2_vl_vision": {"embed_dim": 32},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "roc_bert": {"shape_vocab_size": 16, "pronunciation_vocab_size": 16},
}

"""Tiny random checkpoints, with the toy tokenizer, of families that run on transformers' own modules.

`write_tiny(folder, model_type, seed, **config_fields)` writes any type that transformers has. Each has four
layers, a sliding window of 12 tokens where the family has one, and non-trivial norms, biases and head scales.
"""

from tools.tiny_checkpoints import write_tiny

__all__ = ["FAMILIES", "write_tiny"]

# gemma3, gemma4 and qwen3_5 are multimodal checkpoints. qwen3_5 and lfm2 have recurrent layers.
FAMILIES = (
    "gemma2",
    "gemma3_text",
    "gemma3",
    "gemma4",
    "phi3",
    "qwen3_moe",
    "qwen3_5",
    "gpt_oss",
    "granite",
    "smollm3",
    "lfm2",
    "gpt2",
)

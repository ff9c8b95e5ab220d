"""The shapes of the shipped configs' models, so that planning them needs no network and no licence."""

from pathlib import Path
from typing import Any

from tt_ext.config.schema import Config
from tt_ext.runtime.files import write_json
from tt_ext.runtime.hub import downloaded_folder

_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
_SHAPES = {
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", 128_256, 4096, 14_336, 32, 32, 8, False),
    "meta-llama/Llama-3.2-3B-Instruct": ("llama", 128_256, 3072, 8192, 28, 24, 8, True),
    "meta-llama/Llama-3.2-1B-Instruct": ("llama", 128_256, 2048, 8192, 16, 32, 8, True),
    "Qwen/Qwen2.5-72B-Instruct": ("qwen2", 152_064, 8192, 29_568, 80, 64, 8, False),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", 151_936, 2048, 11_008, 36, 16, 2, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 151_936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 151_936, 896, 4864, 24, 14, 2, True),
    "Qwen/Qwen3-32B": ("qwen3", 151_936, 5120, 25_600, 64, 64, 8, False),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", 151_936, 2048, 6144, 48, 32, 4, False),
    "Qwen/Qwen3-4B-Base": ("qwen3", 151_936, 2560, 9728, 36, 32, 8, True),
    "Qwen/Qwen3-1.7B": ("qwen3", 151_936, 2048, 6144, 28, 16, 8, True),
    # The 12B checkpoint is multimodal. These are the shapes of its text model, which is all that runs.
    "google/gemma-3-12b-it": ("gemma3_text", 262_208, 3840, 15_360, 48, 16, 8, True),
    "google/gemma-3-1b-it": ("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 49_152, 960, 2560, 32, 15, 5, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49_152, 576, 1536, 30, 9, 3, True),
}
_FURTHER_FIELDS = {
    "Qwen/Qwen3-30B-A3B": {
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "Qwen/Qwen3-32B": {"head_dim": 128},
    "Qwen/Qwen3-4B-Base": {"head_dim": 128},
    "Qwen/Qwen3-1.7B": {"head_dim": 128},
    "google/gemma-3-12b-it": {"head_dim": 256, "sliding_window": 1024},
    "google/gemma-3-1b-it": {"head_dim": 256, "sliding_window": 512},
}
KNOWN: dict[str, dict[str, Any]] = {
    name: dict(zip(_FIELDS, shape, strict=True)) | _FURTHER_FIELDS.get(name, {})
    for name, shape in _SHAPES.items()
}


def with_known_shapes(config: Config, scratch: Path) -> Config:
    """Points each known model that is not downloaded to a config.json, which it writes under `scratch`."""
    blocks: dict[str, Any] = {}
    for key, block in config.pretrained_blocks.items():
        source = block.get("source")
        if (
            key != "tokenizer"
            and source in KNOWN
            and downloaded_folder(source, block.get("revision")) is None
        ):
            (scratch / source).mkdir(parents=True, exist_ok=True)
            write_json(scratch / source / "config.json", KNOWN[source])
            blocks[key] = block | {"source": str(scratch / source), "revision": None}
    return config.with_pretrained_blocks(blocks)

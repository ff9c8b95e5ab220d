"""A GGUF file as an ordinary transformers folder, so that its own numbers can be scored with no server.

transformers' `gguf_file=` will not do for the weights. It drops what it does not know, such as Llama 3's and Gemma 3's
RoPE scaling, reads no split file, and holds the whole model. Here a setting or a tensor that is not read is refused.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, processors
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.models.export import write_shards
from tt_ext.runtime import files
from tt_ext.teacher.served.gguf_file import GgufCheckpoint

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "granite": "granite",
}
_SHAPE = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
# The tensors' shapes say the same, or they have no effect.
_IGNORED_SETTINGS = ("vocab_size", "attention.value_length", "rope.scaling.finetuned")
_ROPE_FACTORS = "rope_freqs.weight"
_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps": f"mlp.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
}
_GEMMA_MODULES = _LAYER_MODULES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_NARROW_TYPES = {gguf.GGMLQuantizationType.F16: torch.float16, gguf.GGMLQuantizationType.BF16: torch.bfloat16}
# llama.cpp also stops at these, though a file's header has room for only three end tokens.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>")
# For a file that does not say, llama.cpp starts a text with BOS under these pre-tokenizers.
_ADDS_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")


def write_dequantized(file: Path, folder: Path) -> None:
    """Of a split model, name the first file. It holds about a gigabyte of weights at a time, or one tensor."""
    checkpoint = GgufCheckpoint(str(file))
    config = _config(checkpoint)
    names = _tensor_names(checkpoint, config)
    with files.atomic_folder(folder, "Free some space: a quantized weight takes four bytes here.") as draft:
        config.save_pretrained(draft)
        files.write_json(draft / "generation_config.json", {"eos_token_id": config.eos_token_id})
        _write_tokenizer(checkpoint, draft)
        write_shards(draft, _weights(checkpoint, config, names))


def _refusal(checkpoint: GgufCheckpoint, reason: str) -> UserError:
    return UserError(
        f"{checkpoint.source} cannot be scored without a server: {reason}. Serve it with "
        f"`llama-server -m {checkpoint.source}`, and give the server's URL in its place."
    )


def _config(checkpoint: GgufCheckpoint) -> Any:
    architecture = checkpoint.architecture
    if architecture not in _MODEL_TYPES:
        raise _refusal(
            checkpoint, f"its architecture, {architecture}, is not one of {', '.join(_MODEL_TYPES)}"
        )
    prefix = f"{architecture}."
    unread = {
        key.removeprefix(prefix): checkpoint.field(key) for key in checkpoint.fields if key.startswith(prefix)
    }
    try:
        fields = _take_fields(checkpoint, unread)
    except KeyError as error:
        raise _refusal(checkpoint, f"it lacks the setting {error}") from None
    if left := [name for name, value in unread.items() if value and name not in _IGNORED_SETTINGS]:
        raise _refusal(checkpoint, f"its setting {left[0]} is not supported")
    config = transformers.AutoConfig.for_model(_MODEL_TYPES[architecture], **fields)
    config.architectures = [type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"]
    return config


def _take_fields(checkpoint: GgufCheckpoint, unread: dict[str, Any]) -> dict[str, Any]:
    """The fields of config.json. It removes from `unread` each setting that it accounts for."""
    architecture, take = checkpoint.architecture, unread.pop
    fields = {field: take(setting) for field, setting in _SHAPE.items()}
    heads, layers = fields["num_attention_heads"], fields["num_hidden_layers"]
    if not isinstance(heads, int) or isinstance(fields["intermediate_size"], list):
        raise _refusal(checkpoint, "its layers differ in shape")
    head_dim = take("attention.key_length", fields["hidden_size"] // heads)
    if take("rope.dimension_count", head_dim) != head_dim:
        raise _refusal(checkpoint, "its RoPE covers only part of a head")
    fields |= {
        "head_dim": head_dim,
        "num_key_value_heads": take("attention.head_count_kv", heads),
        "rope_parameters": _take_rope(checkpoint, unread, fields["max_position_embeddings"]),
        "vocab_size": checkpoint.profile.vocab_size,
        "tie_word_embeddings": "output.weight" not in checkpoint.tensors,
        "bos_token_id": checkpoint.field("tokenizer.ggml.bos_token_id"),
        "eos_token_id": _end_ids(checkpoint),
        "pad_token_id": None,
        "dtype": "float32",
    }
    if architecture == "qwen3moe":
        fields |= {
            "num_experts": take("expert_count"),
            "num_experts_per_tok": take("expert_used_count"),
            "moe_intermediate_size": take("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }
    if architecture == "granite":
        fields |= {
            "logits_scaling": take("logit_scale"),
            "embedding_multiplier": take("embedding_scale", 0) or 1.0,
            "residual_multiplier": take("residual_scale", 0) or 1.0,
            "attention_multiplier": take("attention.scale", 0) or head_dim**-0.5,
        }
    if architecture.startswith("gemma"):
        # No file holds this scalar. llama.cpp knows the 27B models, where it differs, by their depth.
        is_27b = layers == (46 if architecture == "gemma2" else 62)
        fields |= {
            "query_pre_attn_scalar": fields["hidden_size"] // heads if is_27b else head_dim,
            "sliding_window": take("attention.sliding_window"),
            "final_logit_softcapping": take("final_logit_softcapping", 0) or None,
        }
    if architecture == "gemma2":
        fields["attn_logit_softcapping"] = take("attn_logit_softcapping")
    if architecture == "gemma3":
        local = {"rope_type": "default", "rope_theta": take("rope.freq_base_swa", 10_000.0)}
        fields["rope_parameters"] = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    return fields


def _take_rope(checkpoint: GgufCheckpoint, unread: dict[str, Any], max_positions: int) -> dict[str, Any]:
    theta, kind = unread.pop("rope.freq_base", 10_000.0), unread.pop("rope.scaling.type", "linear")
    factor = unread.pop("rope.scaling.factor", 0) or 1.0
    original = unread.pop("rope.scaling.original_context_length", max_positions)
    divisors = checkpoint.read(_ROPE_FACTORS)
    if kind == "none" or factor == 1:
        scaling = {"rope_type": "default"} if divisors is None else _llama3_scaling(divisors.numpy(), theta)
    elif kind == "linear" and divisors is None:
        scaling = {"rope_type": kind, "factor": factor}
    elif kind == "yarn" and divisors is None:
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    else:
        scaling = None
    if scaling is None:
        raise _refusal(checkpoint, "its RoPE scaling is not supported")
    return {"rope_theta": theta, **scaling}


def _llama3_scaling(divisors: np.ndarray, theta: float) -> dict[str, Any] | None:
    """A file holds only each frequency's divisor. None unless Llama 3's settings give the same."""
    factor, low, high, original = float(divisors.max()), 1.0, 4.0, 8192
    turns = original * theta ** -(np.arange(len(divisors)) / len(divisors)) / (2 * math.pi)
    smooth = np.clip((turns - low) / (high - low), 0, 1)
    if not np.allclose(1 / divisors, (1 - smooth) / factor + smooth, rtol=1e-4):
        return None
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": original,
    }


def _end_ids(checkpoint: GgufCheckpoint) -> list[int]:
    named = [checkpoint.field(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    known = [n for n, token in enumerate(checkpoint.field("tokenizer.ggml.tokens")) if token in _END_TOKENS]
    return [number for number in dict.fromkeys(named + known) if number is not None]


def _tensor_names(checkpoint: GgufCheckpoint, config: Any) -> dict[str, str]:
    """transformers' name for each of the file's, with `{}` for an expert's number. They must fill the model."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers fuses the experts as it loads them, and checks them then.
    missing = {name: tuple(x.shape) for name, x in model.named_parameters() if ".experts." not in name}
    modules, names = _GEMMA_MODULES if checkpoint.architecture.startswith("gemma") else _LAYER_MODULES, {}
    for stored, tensor in checkpoint.tensors.items():
        if stored == _ROPE_FACTORS:
            continue
        module, _, kind = stored.rpartition(".")
        if layer := re.fullmatch(r"blk\.(\d+)\.(.+)", module):
            name = f"model.layers.{layer[1]}.{modules.get(layer[2])}.{kind}"
        else:
            name = f"{_OUTER_MODULES.get(module)}.{kind}"
        is_experts = "{}" in name and checkpoint.architecture == "qwen3moe"
        if not is_experts and missing.pop(name, None) != tuple(reversed(tensor.shape.tolist())):
            raise _refusal(checkpoint, f"its tensor {stored} does not fit transformers' {config.model_type}")
        names[stored] = name
    if missing:
        raise _refusal(checkpoint, f"it has no tensor for {next(iter(missing))}")
    return names


def _weights(checkpoint: GgufCheckpoint, config: Any, names: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Undoes what llama.cpp's converter does to a tensor."""
    for stored, name in names.items():
        tensor = checkpoint.read(stored)
        assert tensor is not None
        if checkpoint.architecture in ("llama", "granite") and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp's RoPE rotates neighbouring pairs, and transformers' the two halves of a head.
            tensor = tensor.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).reshape(tensor.shape)
        if checkpoint.architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor - 1
        else:
            tensor = tensor.to(_NARROW_TYPES.get(checkpoint.tensors[stored].tensor_type, torch.float32))
        if "{}" in name:
            yield from ((name.format(number), expert.clone()) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


def _write_tokenizer(checkpoint: GgufCheckpoint, folder: Path) -> None:
    files.copy_matching(checkpoint.profile.folder, ["tokenizer*", "chat_template.jinja"], folder)
    adds_bos, bos_id = (
        checkpoint.field(f"tokenizer.ggml.{key}") for key in ("add_bos_token", "bos_token_id")
    )
    if adds_bos is None:
        is_sentencepiece = checkpoint.field("tokenizer.ggml.model") == "llama"
        adds_bos = is_sentencepiece or checkpoint.field("tokenizer.ggml.pre") in _ADDS_BOS
    if adds_bos and bos_id is not None:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        bos = tokenizer.id_to_token(bos_id)
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, bos_id)])
        tokenizer.save(str(folder / "tokenizer.json"))
    # The class that the model type implies would bring its own rules for splitting text.
    settings = files.read_json(folder / "tokenizer_config.json") | {
        "tokenizer_class": "PreTrainedTokenizerFast"
    }
    files.write_json(folder / "tokenizer_config.json", settings)

"""Toy models as GGUF files, in the form that llama.cpp's converter gives them. real_llama_cpp.py checks that."""

import gguf
import numpy as np
import torch
import transformers

from tt_ext.compression.gguf.tokenizer import Vocabulary
from tt_ext.data.chat.tokenizer import load_tokenizer
from tt_ext.guard.toys import write_toy

LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 8, "tie_word_embeddings": True}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GRANITE = {
    "logits_scaling": 2.0,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.3,
}
# By llama.cpp's name: transformers' model type, and the fields of its config.
ARCHITECTURES = {
    "llama": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "qwen2": ("qwen2", {"num_attention_heads": 2, "rope_parameters": {"rope_theta": 1e6, **YARN}}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "granite": ("granite", GRANITE | {"num_attention_heads": 2, "num_key_value_heads": 1}),
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "logit_scale": "logits_scaling",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
}


def toy_gguf(folder, architecture, kind="F32", edit=lambda _writer: None, claimed=None):
    """The file, and transformers' model with the weights as the file rounds them. `edit` may add to the file."""
    family, fields = ARCHITECTURES[architecture]
    sizes = SIZES | {"head_dim": 32, "max_position_embeddings": 16384, "initializer_range": 0.1}
    source = write_toy(folder / architecture, family, **sizes | fields)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    config, file = model.config, folder / f"{architecture}.gguf"
    writer = gguf.GGUFWriter(file, claimed or architecture)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings = {key: getattr(config, name, None) for key, name in SETTINGS.items()}
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(16) / 16)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        settings["rope.scaling.factor"] = rope["factor"]
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    for key, value in settings.items():
        if value is not None:
            (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(
                f"{writer.arch}.{key}", value
            )
    tokenizer = load_tokenizer(source, architecture)
    Vocabulary(tokenizer, config.vocab_size, [config.eos_token_id], 0, architecture).add_to(writer)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for name, tensor in _unfused(model):
        stored_as = gguf.GGMLQuantizationType[kind if tensor.dim() > 1 else "F32"]
        tensor.copy_(torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), stored_as), stored_as)))
        values = tensor.numpy() + (architecture.startswith("gemma") and name.endswith("norm.weight"))
        if architecture in ("llama", "granite") and name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, 2, 16, 64).swapaxes(1, 2).reshape(values.shape)
        data = gguf.quantize(np.ascontiguousarray(values), stored_as)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), data, raw_dtype=stored_as)
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file, model


def _unfused(model):
    for name, parameter in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate_proj", "up_proj"), parameter.data.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{part}.weight"), half
        else:
            yield name + ".weight" * name.endswith("experts.down_proj"), parameter.data

"""torchtune's names for tensors and modules, and Hugging Face's."""

import re

_WHOLE_MODEL = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}


def hf_module_name(name: str) -> str:
    if found := re.fullmatch(r"(layers\.\d+)\.(.+)", name):
        layer, inner = found.groups()
        return f"model.{layer}.{_IN_A_LAYER.get(inner, inner.replace('attn.', 'self_attn.'))}"
    return _WHOLE_MODEL.get(name, name)


def hf_name(name: str) -> str:
    module, _, tensor = name.rpartition(".")
    return f"{hf_module_name(module)}.{tensor.replace('scale', 'weight')}"


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_a.weight", ".lora_b.weight", ".magnitude"))

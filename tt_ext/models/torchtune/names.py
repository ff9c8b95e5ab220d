"""Maps torchtune's names for tensors and modules to those of transformers."""

import re

_TOP_LEVEL = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}
# What torch.compile, DDP, activation checkpointing and FSDP1 put into the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module")


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def hf_module_name(name: str) -> str:
    if found := re.fullmatch(r"(layers\.\d+)\.(.+)", name):
        layer, inner = found.groups()
        return f"model.{layer}.{_IN_A_LAYER.get(inner, inner.replace('attn.', 'self_attn.'))}"
    return _TOP_LEVEL.get(name, name)


def hf_name(name: str) -> str:
    module, _, tensor = name.rpartition(".")
    if module.endswith((".lora_a", ".lora_b")):
        return f"{hf_name(module)}.{tensor}"
    return f"{hf_module_name(module)}.{tensor.replace('scale', 'weight')}"

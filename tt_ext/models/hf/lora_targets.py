"""Finds the linear layers that `lora_attn_modules` and `apply_lora_to_mlp` mean, in any family."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from torch import nn

from tt_ext.models.quantize import is_linear

_Q, _K, _V, _OUTPUT = "q_proj", "k_proj", "v_proj", "output_proj"
# By the last part of a name inside an attention or recurrent layer. A fused layer serves several targets.
_PROJECTIONS = {
    r"q|q_proj|query|wq|q_[ab]_proj|receptance": {_Q},
    r"k|k_proj|key|wk": {_K},
    r"v|v_proj|value|wv": {_V},
    r"kv_proj|kv_b_proj|kv_a_proj_with_mqa": {_K, _V},
    r"qkv_proj|c_attn|query_key_value|wqkv|in_proj|in_proj_qkvz?|linear_[xy]": {_Q, _K, _V},
    r"o|o_proj|out_proj|c_proj|dense|wo|output|linear_out": {_OUTPUT},
}
_MIXERS = re.compile(r"attn|attention|mixer|mamba|conv|temporal_block|lstm")
# Routed experts and their routers stay frozen, as do layers that text alone never reaches, or that are never called.
_NEVER = re.compile(
    r"(^|\.)(experts|router|gate|shared_expert_gate|indexer|altup|encoder_attn|cross_?att[a-z]*)(\.|$)"
)
_MLP_LAYERS = re.compile(r"(gate|up|down|gate_up)_proj")


def lora_targets(blocks: Mapping[str, nn.Module], targets: Collection[str]) -> list[str]:
    """The modules' full names."""
    # A weight that several layers share, as in Zamba, could not hold all their adapters once they are merged.
    uses = Counter(
        id(p) for block in blocks.values() for _, p in block.named_parameters(remove_duplicate=False)
    )
    return [
        f"{prefix}.{name}"
        for prefix, block in blocks.items()
        for name, module in block.named_modules()
        if is_linear(module) and uses[id(module.weight)] == 1 and _roles(block, name) & set(targets)
    ]


def _roles(block: nn.Module, name: str) -> set[str]:
    parent_name, _, leaf = name.rpartition(".")
    if _NEVER.search(name):
        return set()
    if not _MIXERS.search(parent_name) or _MLP_LAYERS.fullmatch(leaf):
        return {"mlp"}
    # Mamba's fused kernels read this weight directly and would skip an adapter, so PEFT refuses it too.
    if leaf == "out_proj" and hasattr(block.get_submodule(parent_name), "D"):
        return set()
    return next((roles for names, roles in _PROJECTIONS.items() if re.fullmatch(names, leaf.lower())), set())

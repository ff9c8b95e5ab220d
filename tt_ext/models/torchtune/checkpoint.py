"""Maps the tensors of a torchtune decoder to those of its checkpoint, and to those of transformers."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights, AdapterNaming, PeftAdapter
from tt_ext.models.backbone import Merged, NamedTensors
from tt_ext.models.lora import is_adapter
from tt_ext.models.weights import MISMATCH_HINT, CheckpointerWeights, Weights
from tt_ext.runtime import sharding
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_EMBEDDING, _HEAD = "tok_embeddings.weight", "output.weight"
_TOP_LEVEL = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
_IN_A_LAYER = {
    "sa_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
}


class TorchtuneCheckpoint:
    """The methods are documented on `Checkpoint`. Build it before the head is untied."""

    def __init__(self, decoder: TransformerDecoder, weights: Weights) -> None:
        self.decoder, self.weights = decoder, weights
        self._may_lack_head = self.ties_word_embeddings()

    def check(self) -> None:
        label, stored = self.weights.label, self.weights.shapes
        wanted = {
            self.stored_name(name): tuple(parameter.shape)
            for name, parameter in self.decoder.named_parameters()
            if not is_adapter(name) and not self._is_read_from_embedding(name)
        }
        for name, shape in wanted.items():
            if name not in stored:
                raise UserError(f"{label} has no tensor {name}. {MISMATCH_HINT}")
            if stored[name] != shape:
                raise UserError(f"{label}: {name} has shape {stored[name]}, not {shape}. {MISMATCH_HINT}")
        unused = stored.keys() - wanted.keys() - {self.stored_name(_HEAD)}
        if unused := {name for name in unused if not name.endswith("rotary_emb.inv_freq")}:
            raise UserError(
                f"{label} has a tensor {min(unused)} that the model has no place for. {MISMATCH_HINT}"
            )

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.weights.shapes

    def stored_name(self, name: str) -> str:
        return name if isinstance(self.weights, CheckpointerWeights) else hf_name(name)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        name = _EMBEDDING if self._is_read_from_embedding(name) else name
        return self.weights.read(self.stored_name(name), rows)

    def release(self) -> None:
        self.weights.release()

    def adapter_naming(self, adapter: PeftAdapter) -> AdapterNaming:
        return AdapterNaming(hf_name)

    def final_tensors(self, merged: Merged, dtype: torch.dtype, world: World) -> NamedTensors:
        for name, _ in self.decoder.named_parameters():
            if is_adapter(name):
                continue
            tensor = merged(name, dtype)
            yield hf_name(name), self._in_hf_row_order(name, tensor)
            if name == _EMBEDDING and self.ties_word_embeddings() and self.has(_HEAD):
                yield hf_name(_HEAD), tensor.clone()

    def final_name(self, name: str) -> str | None:
        return hf_name(name)

    def ties_word_embeddings(self) -> bool:
        return isinstance(self.decoder.output, TiedLinear)

    def peft_tensors(self, trained: NamedTensors) -> NamedTensors:
        return ((hf_name(name), self._in_hf_row_order(name, tensor)) for name, tensor in trained)

    def peft_target(self, module_name: str) -> str:
        return _hf_module_name(module_name).rpartition(".")[2]

    def _is_read_from_embedding(self, name: str) -> bool:
        return name == _HEAD and self._may_lack_head and not self.has(_HEAD)

    def _in_hf_row_order(self, name: str, tensor: Tensor) -> Tensor:
        """Undoes the permutation of q_proj and k_proj that torchtune's checkpointer applies for its RoPE."""
        weights = self.weights
        is_permuted = isinstance(weights, CheckpointerWeights) and weights.block["model_type"] != "QWEN2"
        if is_permuted and (".q_proj." in name or ".k_proj." in name) and not name.endswith("lora_a.weight"):
            return tensor.unflatten(0, (-1, self.decoder.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor


def _hf_module_name(name: str) -> str:
    if found := re.fullmatch(r"(layers\.\d+)\.(.+)", name):
        layer, inner = found.groups()
        return f"model.{layer}.{_IN_A_LAYER.get(inner, inner.replace('attn.', 'self_attn.'))}"
    return _TOP_LEVEL.get(name, name)


def hf_name(name: str) -> str:
    module, _, tensor = name.rpartition(".")
    if module.endswith((".lora_a", ".lora_b")):
        return f"{hf_name(module)}.{tensor}"
    return f"{_hf_module_name(module)}.{tensor.replace('scale', 'weight')}"


def check_loaded_state_dicts(decoder: TransformerDecoder, weights: Weights) -> RemovableHandle:
    """A stock recipe loads its checkpointer's state dict over the weights that `from_pretrained` has read.

    For most families the checkpointer reorders the rows of q and k for torchtune's RoPE. `from_pretrained`
    applies RoPE as transformers does, so every tensor would load and the model would be wrong.
    """
    return decoder.layers[0].attn.register_load_state_dict_pre_hook(partial(_check_row_order, weights))


def _check_row_order(
    weights: Weights, attention: Any, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    name, given = hf_name("layers.0.attn.q_proj.weight"), state.get(f"{prefix}q_proj.weight")
    if given is None or given.is_meta:
        return
    if isinstance(weights, AdaptedWeights):
        raise UserError(
            f"{weights.name} is a PEFT adapter, and loading a state dict over it would discard some of it. "
            "Use `tune run tt_ext/kd_distributed`, or give a stock recipe the merged model."
        )
    if given.shape != weights.shapes[name]:
        return  # Either load_state_dict refuses the shape, or these are a quantized model's packed bytes.
    given, plain = sharding.whole(given).float().cpu(), weights.read(name).float()
    reordered = plain.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2)
    plain_similarity, reordered_similarity = (
        float(torch.cosine_similarity(given.flatten(), rows.flatten(), dim=0)) for rows in (plain, reordered)
    )
    hint = (
        "Use `tune run tt_ext/kd_distributed`, which takes the same config, or give a stock recipe one of "
        "torchtune's own model builders."
    )
    if reordered_similarity > max(plain_similarity, 0.5):
        raise UserError(
            f"The state dict for {weights.label} has its q and k rows in the order of torchtune's "
            f"checkpointers, but from_pretrained needs Hugging Face's, so its loss would be wrong. {hint}"
        )
    if plain_similarity < 0.5:
        logger.warning(
            f"the state dict does not come from {weights.label}, so from_pretrained cannot check the order of "
            f"its q and k rows. If one of torchtune's checkpointers read it, the loss may be wrong. {hint}"
        )

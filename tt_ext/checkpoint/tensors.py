"""The trained student's tensors, whole, one at a time. Every rank must walk through them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.models import shards
from tt_ext.models.names import is_adapter

Named = Iterator[tuple[str, Tensor]]


def adapted_modules(decoder: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in decoder.named_modules() if hasattr(module, "lora_a")}


def lora_scale(module: Any) -> float:
    return getattr(module, "scaling", None) or module.alpha / module.rank


@torch.no_grad()
def merged_tensors(decoder: TransformerDecoder, with_tied_head: bool) -> Named:
    """Under torchtune's names. The live weights are never changed."""
    adapted = adapted_modules(decoder)
    for name, parameter in decoder.named_parameters():
        if not is_adapter(name):
            owner, _, kind = name.rpartition(".")
            tensor = shards.whole(parameter)
            yield name, _merge(adapted[owner], kind, tensor) if owner in adapted else tensor
    if with_tied_head and isinstance(decoder.output, TiedLinear):
        yield "output.weight", shards.whole(decoder.tok_embeddings.weight).clone()


def adapter_tensors(decoder: TransformerDecoder) -> Named:
    return ((name, shards.whole(p)) for name, p in decoder.named_parameters() if is_adapter(name))


def _merge(module: nn.Module, kind: str, tensor: Tensor) -> Tensor:
    is_dora = hasattr(module, "magnitude")
    if kind == "bias" and not is_dora:
        return tensor
    base = tensor if kind == "weight" else shards.whole(module.get_parameter("weight"))
    a, b = (shards.whole(module.get_parameter(f"lora_{half}.weight")).float() for half in "ab")
    weight = base.float().addmm(b, a, alpha=lora_scale(module))
    if not is_dora:
        return weight.to(tensor.dtype)
    # torchtune's DoRA rescales the bias along with the weight.
    gain = shards.whole(module.get_parameter("magnitude")).float() / weight.norm(dim=1)
    return (weight * gain[:, None] if kind == "weight" else tensor * gain).to(tensor.dtype)


def in_hf_row_order(tensors: Named, decoder: TransformerDecoder, permuted: bool) -> Named:
    """Undo torchtune's reordering of each head's q and k rows, if its checkpointer made one."""
    for name, tensor in tensors:
        is_qk = ".q_proj." in name or ".k_proj." in name
        if permuted and is_qk and not name.endswith("lora_a.weight"):
            tensor = tensor.unflatten(0, (-1, decoder.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor

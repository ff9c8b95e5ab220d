"""The trained student's tensors, whole, one at a time. Every rank must walk through them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.distributed import shards
from tt_ext.models.token_rows import TokenRows
from tt_ext.models.torchtune.names import is_adapter

Named = Iterator[tuple[str, Tensor]]


def adapted_modules(decoder: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in decoder.named_modules() if hasattr(module, "lora_a")}


def lora_scale(module: Any) -> float:
    return getattr(module, "scaling", None) or module.alpha / module.rank


@dataclass
class MergeRounding:
    """Sums of squares over all merged weights: of the adapters' update, and of the error in storing it."""

    update: float = 0.0
    error: float = 0.0

    @property
    def lost_share(self) -> float:
        """0 if the stored weights are exact, and 1 if they are still the pretrained ones."""
        return math.sqrt(self.error / self.update) if self.update else 0.0

    def add(self, base: Tensor, merged: Tensor, stored: Tensor) -> None:
        self.update += float(torch.dist(merged, base.float())) ** 2
        self.error += float(torch.dist(merged, stored.float())) ** 2


@torch.no_grad()
def merged_tensors(
    decoder: TransformerDecoder, with_tied_head: bool, dtype: torch.dtype, rounding: MergeRounding
) -> Named:
    """Under torchtune's names, merged in fp32 and then cast. The live weights are never changed."""
    adapted, token_rows = adapted_modules(decoder), _token_rows(decoder)
    for name, parameter in decoder.named_parameters():
        if is_adapter(name):
            continue
        owner, _, kind = name.rpartition(".")
        tensor = shards.whole(parameter)
        if owner in adapted:
            merged = _merge(adapted[owner], kind, tensor)
            stored = merged.to(dtype)
            rounding.add(tensor, merged, stored)
        elif owner in token_rows:
            stored = tensor.to(dtype, copy=True)
            stored[token_rows[owner].ids] = _trained_rows(token_rows[owner], tensor).to(dtype)
        else:
            stored = tensor.to(dtype)
        yield name, stored
        if name == "tok_embeddings.weight" and with_tied_head and isinstance(decoder.output, TiedLinear):
            yield "output.weight", stored.clone()


def adapter_tensors(decoder: TransformerDecoder) -> Named:
    """Trained token rows come whole, as PEFT stores them, and not as a difference."""
    for owner, module in adapted_modules(decoder).items():
        named = module.named_parameters(prefix=owner)
        yield from ((name, shards.whole(parameter)) for name, parameter in named if is_adapter(name))
    for owner, rows in _token_rows(decoder).items():
        matrix = shards.whole(decoder.get_parameter(f"{owner}.weight"))
        yield f"{owner}.token_rows", _trained_rows(rows, matrix)


def _token_rows(decoder: TransformerDecoder) -> dict[str, TokenRows]:
    """By the name of the module whose rows they change."""
    names = {"tok_embeddings": "embedding_rows", "output": "head_rows"}
    return {owner: getattr(decoder, name) for owner, name in names.items() if hasattr(decoder, name)}


def _trained_rows(rows: TokenRows, matrix: Tensor) -> Tensor:
    return matrix[rows.ids].float() + shards.whole(rows.delta).T


def _merge(module: nn.Module, kind: str, tensor: Tensor) -> Tensor:
    """In fp32."""
    is_dora = hasattr(module, "magnitude")
    if kind == "bias" and not is_dora:
        return tensor.float()
    base = tensor if kind == "weight" else shards.whole(module.get_parameter("weight"))
    a, b = (shards.whole(module.get_parameter(f"lora_{half}.weight")).float() for half in "ab")
    weight = base.float().addmm(b, a, alpha=lora_scale(module))
    if not is_dora:
        return weight
    # torchtune's DoRA rescales the bias along with the weight.
    gain = shards.whole(module.get_parameter("magnitude")).float() / weight.norm(dim=1)
    return weight * gain[:, None] if kind == "weight" else tensor * gain


def in_hf_row_order(tensors: Named, decoder: TransformerDecoder, permuted: bool) -> Named:
    """Undo torchtune's reordering of each head's q and k rows, if its checkpointer made one."""
    for name, tensor in tensors:
        is_qk = ".q_proj." in name or ".k_proj." in name
        if permuted and is_qk and not name.endswith("lora_a.weight"):
            tensor = tensor.unflatten(0, (-1, decoder.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor

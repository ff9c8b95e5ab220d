"""Yields the trained student's tensors, unsharded, one at a time. Every rank must iterate, since each is a gather."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.models.export import exported_parameter
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import is_adapter
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime import sharding

NamedTensors = Iterator[tuple[str, Tensor]]


def merged_tensors(student: CausalLM, with_tied_head: bool, dtype: torch.dtype) -> NamedTensors:
    """Under torchtune's names."""
    decoder: TransformerDecoder = student.module
    token_rows = _token_rows(decoder)
    for name, _ in decoder.named_parameters():
        if is_adapter(name):
            continue
        stored = exported_parameter(student, name, dtype, token_rows.get(name.removesuffix(".weight")))
        yield name, stored
        if name == "tok_embeddings.weight" and with_tied_head and isinstance(decoder.output, TiedLinear):
            yield "output.weight", stored.clone()


def adapter_tensors(decoder: TransformerDecoder) -> NamedTensors:
    """Every trained tensor. Token rows are given as PEFT stores them: their new values, not their change."""
    for name, parameter in decoder.named_parameters():
        if parameter.requires_grad and not name.endswith("_rows.delta"):
            yield name, sharding.whole(parameter)
    for owner, rows in _token_rows(decoder).items():
        matrix = sharding.whole(decoder.get_parameter(f"{owner}.weight"))
        yield f"{owner}.token_rows", rows.trained_rows(matrix)


def _token_rows(decoder: TransformerDecoder) -> dict[str, TokenRows]:
    """By the name of the module whose rows they change."""
    names = {"tok_embeddings": "embedding_rows", "output": "head_rows"}
    return {owner: getattr(decoder, name) for owner, name in names.items() if hasattr(decoder, name)}


def in_hf_row_order(tensors: NamedTensors, decoder: TransformerDecoder, permuted: bool) -> NamedTensors:
    """Undoes the permutation of q_proj and k_proj that torchtune's checkpointer applies for its RoPE."""
    for name, tensor in tensors:
        is_qk = ".q_proj." in name or ".k_proj." in name
        if permuted and is_qk and not name.endswith("lora_a.weight"):
            tensor = tensor.unflatten(0, (-1, decoder.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        yield name, tensor

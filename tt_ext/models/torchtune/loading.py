"""Fills a model on the meta device with its weights. Each rank reads only its own rows."""

import math

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchao.dtypes.nf4tensor import to_nf4
from torchtune.modules import TiedLinear, TransformerDecoder
from torchtune.training import load_from_full_model_state_dict

from tt_ext.distributed import shards
from tt_ext.errors import UserError
from tt_ext.models.quantize import QuantizedLinear
from tt_ext.models.torchtune.names import is_adapter
from tt_ext.models.weights import Weights
from tt_ext.utils.tensors import is_finite


def check_names_and_shapes(decoder: TransformerDecoder, weights: Weights) -> None:
    wanted = {name: tuple(p.shape) for name, p in decoder.named_parameters() if not is_adapter(name)}
    weights.check_fit(wanted, spare=["output.weight"])


def match_checkpoint(decoder: TransformerDecoder, weights: Weights) -> None:
    """Before sharding: check it, and untie the head if the checkpoint has one of its own."""
    check_names_and_shapes(decoder, weights)
    head, embeddings = (weights.stored_name(name) for name in ("output.weight", "tok_embeddings.weight"))
    if isinstance(decoder.output, TiedLinear) and head in weights.shapes:
        like = decoder.tok_embeddings.weight
        blocks = [slice(start, start + 8192) for start in range(0, len(like), 8192)]
        if not all(torch.equal(weights.read(head, rows), weights.read(embeddings, rows)) for rows in blocks):
            decoder.output = nn.Linear(like.shape[1], len(like), bias=False, device="meta", dtype=like.dtype)
            decoder.output.requires_grad_(like.requires_grad)


def load_weights(decoder: TransformerDecoder, weights: Weights, device: torch.device, seed: int) -> None:
    state, sharded_nf4 = {}, {}
    for name, parameter in decoder.named_parameters():
        owner = decoder.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, QuantizedLinear) and parameter is owner.weight:
            rows = read_checked(name, shards.local_rows(parameter), torch.float32, weights, device)
            state[name] = shards.sharded_like(parameter, owner.pack(rows))
        elif not shards.is_nf4(parameter):
            state[name] = shards.sharded_like(parameter, first_value(name, parameter, weights, device, seed))
        elif isinstance(parameter, DTensor):
            sharded_nf4[name] = read_checked(name, slice(None), parameter.dtype, weights, torch.device("cpu"))
        else:
            value = read_checked(name, slice(None), parameter.dtype, weights, device)
            state[name] = to_nf4(value, parameter.block_size, parameter.scaler_block_size)
    if sharded_nf4:
        load_from_full_model_state_dict(decoder, sharded_nf4, device)
    decoder.load_state_dict(state, strict=False, assign=True)
    start_dora(decoder)


def place_buffers(decoder: nn.Module, device: torch.device) -> None:
    for module in decoder.modules():
        if rope_init := getattr(module, "rope_init", None):
            with device:
                rope_init()
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                raise UserError(
                    f"{type(module).__name__}.{name} has no value: give the module a `rope_init`."
                )
            setattr(module, name, buffer.to(device))


def first_value(name: str, parameter: Tensor, weights: Weights, device: torch.device, seed: int) -> Tensor:
    """This rank's rows of a parameter before any training."""
    rows = shards.local_rows(parameter)
    if not is_adapter(name):
        return read_checked(name, rows, parameter.dtype, weights, device)
    value = torch.zeros(parameter.shape, dtype=torch.float32, device="cpu")
    if name.endswith("lora_a.weight"):
        # Seeded by name, so that it is the same for any number of ranks. The range is torchtune's.
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode(), seed))
        bound = 1 / math.sqrt(parameter.shape[1])
        value.uniform_(-bound, bound, generator=generator)
    return value[rows].to(device, parameter.dtype, copy=True)


def start_dora(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if isinstance(magnitude := getattr(module, "magnitude", None), Tensor):
            norms = shards.whole(module.get_parameter("weight")).float().norm(dim=1)
            shards.local(magnitude).copy_(norms[shards.local_rows(magnitude)])


def read_checked(
    name: str, rows: slice, dtype: torch.dtype, weights: Weights, device: torch.device
) -> Tensor:
    stored_name = weights.stored_name(name)
    stored = weights.read(stored_name, rows)
    value = stored.to(device, dtype, copy=True)
    if not is_finite(value):
        if is_finite(stored):
            raise UserError(
                f"{weights.label}: {stored_name} is too large for {dtype}. Use dtype=bf16 or fp32."
            )
        raise UserError(
            f"{weights.label}: the tensor {stored_name} holds NaN or infinity. "
            "Use an earlier checkpoint of this model, or download it again."
        )
    return value

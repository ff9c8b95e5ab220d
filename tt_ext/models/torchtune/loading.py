"""Fills a model on the meta device with its weights. Each rank reads only its own shards."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchao.dtypes.nf4tensor import to_nf4
from torchtune.modules import TiedLinear, TransformerDecoder
from torchtune.training import load_from_full_model_state_dict

from tt_ext.errors import UserError
from tt_ext.models.adapters import AttachedAdapter
from tt_ext.models.loading import Devices, converted
from tt_ext.models.lora import init_dora_magnitudes, initial_value, is_adapter
from tt_ext.models.quantize import quantizer_of
from tt_ext.models.weights import Weights
from tt_ext.runtime import sharding


def check_names_and_shapes(decoder: TransformerDecoder, weights: Weights) -> None:
    wanted = {name: tuple(p.shape) for name, p in decoder.named_parameters() if not is_adapter(name)}
    if _reads_head_from_embeddings(decoder, weights):
        del wanted["output.weight"]
    weights.check_fit(wanted, optional=["output.weight"])


def match_checkpoint(decoder: TransformerDecoder, weights: Weights) -> None:
    """Before sharding, checks the checkpoint's tensors, and unties the head if it differs from the embeddings."""
    check_names_and_shapes(decoder, weights)
    head, embeddings = (weights.stored_name(name) for name in ("output.weight", "tok_embeddings.weight"))
    if isinstance(decoder.output, TiedLinear) and head in weights.shapes:
        embedding = decoder.tok_embeddings.weight
        blocks = [slice(start, start + 8192) for start in range(0, len(embedding), 8192)]
        if not all(torch.equal(weights.read(head, rows), weights.read(embeddings, rows)) for rows in blocks):
            decoder.output = nn.Linear(
                embedding.shape[1], len(embedding), bias=False, device="meta", dtype=embedding.dtype
            )
            decoder.output.requires_grad_(embedding.requires_grad)


def load_weights(decoder: TransformerDecoder, weights: Weights, devices: Devices, seed: int) -> None:
    state, sharded_nf4 = {}, {}
    for name, parameter in decoder.named_parameters():
        if not sharding.is_nf4(parameter):
            state[name] = sharding.sharded_like(
                parameter, initial_shard(decoder, name, weights, devices, seed)
            )
        elif isinstance(parameter, DTensor):
            to_host = Devices(devices.compute, torch.device("cpu"))
            sharded_nf4[name] = _read(decoder, name, slice(None), to_host, weights)
        else:
            value = _read(decoder, name, slice(None), devices, weights)
            state[name] = to_nf4(value, parameter.block_size, parameter.scaler_block_size)
    if sharded_nf4:
        load_from_full_model_state_dict(decoder, sharded_nf4, devices.storage)
    decoder.load_state_dict(state, strict=False, assign=True)
    init_dora(decoder)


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


def initial_shard(decoder: nn.Module, name: str, weights: Weights, devices: Devices, seed: int) -> Tensor:
    """This rank's shard of a parameter, before any training."""
    parameter, adapter = decoder.get_parameter(name), attached_adapter(decoder)
    rows = sharding.local_rows(parameter)
    if is_adapter(name) and not (adapter and adapter.has(name)):
        return initial_value(name, parameter.shape, seed)[rows].to(
            devices.storage, parameter.dtype, copy=True
        )
    return _read(decoder, name, rows, devices, weights)


def init_dora(decoder: nn.Module) -> None:
    if attached_adapter(decoder) is None:  # A PEFT adapter has its own magnitudes.
        init_dora_magnitudes(decoder)


def attached_adapter(decoder: nn.Module) -> AttachedAdapter | None:
    return getattr(decoder, "attached_adapter", None)


def _reads_head_from_embeddings(decoder: nn.Module, weights: Weights) -> bool:
    is_untied = getattr(decoder, "is_untied_by_adapter", False)
    return is_untied and weights.stored_name("output.weight") not in weights.shapes


def _read(decoder: nn.Module, name: str, rows: slice, devices: Devices, weights: Weights) -> Tensor:
    is_embedding_copy = name == "output.weight" and _reads_head_from_embeddings(decoder, weights)
    stored_name = weights.stored_name("tok_embeddings.weight" if is_embedding_copy else name)
    read_base, adapter = partial(weights.read, stored_name), attached_adapter(decoder)
    stored = read_base(rows) if adapter is None else adapter.value(name, rows, read_base)
    target = quantizer_of(decoder, name) or decoder.get_parameter(name).dtype
    return converted(stored, target, devices, weights.label, stored_name)

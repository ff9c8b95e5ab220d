"""Fills a model on the meta device with its weights.

Each rank reads only its own shards. The host only sends the stored bytes, and the device casts or quantizes them.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchao.dtypes.nf4tensor import to_nf4
from torchtune.training import load_from_full_model_state_dict

from tt_ext.errors import UserError
from tt_ext.models.backbone import Backbone
from tt_ext.models.lora import init_dora_magnitudes, initial_value, is_adapter
from tt_ext.models.quantize import Quantizer, quantizer_of
from tt_ext.models.rounding import HALF_DTYPES, dither_
from tt_ext.models.weights import row_blocks
from tt_ext.runtime import sharding
from tt_ext.runtime.device import is_finite

_BLOCK_VALUES = 2**23  # converted at a time, which keeps the temporaries under 256 MiB


class Devices(NamedTuple):
    compute: torch.device  # casts, checks and quantizes
    storage: torch.device  # holds the result: the CPU, if FSDP offloads it


def match_checkpoint(backbone: Backbone) -> None:
    """Before sharding, checks the checkpoint's tensors, and unties the head if it differs from the embeddings."""
    checkpoint = backbone.checkpoint
    checkpoint.check()
    embedding, head = f"{backbone.embedding_name}.weight", f"{backbone.head_name}.weight"
    if not (backbone.is_tied() and checkpoint.has(embedding) and checkpoint.has(head)):
        return
    blocks = row_blocks(len(backbone.head_module().weight))
    if not all(torch.equal(checkpoint.read(embedding, rows), checkpoint.read(head, rows)) for rows in blocks):
        backbone.untie_head()


def place_buffers(root: nn.Module, device: torch.device) -> None:
    """Those that the checkpoint stores stay on the meta device until `load_weights`."""
    for module in root.modules():
        if rope_init := getattr(module, "rope_init", None):  # torchtune's way to fill a buffer
            with device:
                rope_init()
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if not buffer.is_meta:
                setattr(module, name, buffer.to(device))


def load_weights(backbone: Backbone, devices: Devices, seed: int) -> None:
    root, values, sharded_nf4 = backbone.module, {}, {}
    for name, parameter in root.named_parameters():
        if not sharding.is_nf4(parameter):
            values[name] = sharding.sharded_like(parameter, _initial_shard(backbone, name, devices, seed))
        elif isinstance(
            parameter, DTensor
        ):  # A torchtune builder's `quantize_base`, which only it can shard.
            sharded_nf4[name] = _read(
                backbone, name, slice(None), devices._replace(storage=torch.device("cpu"))
            )
        else:
            whole = _read(backbone, name, slice(None), devices)
            values[name] = to_nf4(whole, parameter.block_size, parameter.scaler_block_size)
    if sharded_nf4:
        load_from_full_model_state_dict(root, sharded_nf4, devices.storage)
    _assign(root, values)
    for name, buffer in list(root.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            set_tensor(
                root, name, backbone.checkpoint.read(name).to(devices.compute, buffer.dtype, copy=True)
            )
    _finish(backbone)


def reset_trainable(backbone: Backbone, seed: int) -> None:
    for name, parameter in backbone.trainable().items():
        shard = sharding.local(parameter)
        shard.copy_(_initial_shard(backbone, name, Devices(shard.device, shard.device), seed))
    _finish(backbone)


def allocate(root: nn.Module) -> None:
    def empty(parameter: Tensor) -> Tensor:
        shard = torch.empty(sharding.local(parameter).shape, dtype=parameter.dtype)
        return sharding.sharded_like(parameter, shard)

    _assign(root, {name: empty(parameter) for name, parameter in root.named_parameters()})


def dither_master_weights(backbone: Backbone) -> None:
    """For weights that have just been read from the source. Their cast to bf16 still gives the source's values.

    A bf16 run computes with that cast. Without the dither, its forward pass would miss most of a small update, and
    the optimizer would push the master weights well past the model that the run trains and validates.
    """
    if (dtype := dither_dtype(backbone)) is not None:
        for name, parameter in backbone.trainable().items():
            dither_(parameter, dtype, name)


def dither_dtype(backbone: Backbone) -> torch.dtype | None:
    """A source in fp32 needs no dither, since its weights already lie anywhere between two bf16 values."""
    if backbone.dtype == torch.float32 or backbone.has_adapters() or not backbone.trainable():
        return None
    if not backbone.may_dither:
        return None
    stored = backbone.settings.weights.stored_dtype
    return stored if stored in HALF_DTYPES else None


def set_tensor(root: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    setattr(root.get_submodule(owner), leaf, tensor)


def _assign(root: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Replaces those parameters, and keeps tied ones tied."""
    old = dict(root.named_parameters(remove_duplicate=False))
    new = {id(old[name]): nn.Parameter(value, old[name].requires_grad) for name, value in values.items()}
    state = {name: new[id(parameter)] for name, parameter in old.items() if id(parameter) in new}
    root.load_state_dict(state, strict=False, assign=True)


def _finish(backbone: Backbone) -> None:
    backbone.checkpoint.release()
    if backbone.adapter is None:  # A PEFT adapter has its own magnitudes.
        init_dora_magnitudes(backbone.module)


def _initial_shard(backbone: Backbone, name: str, devices: Devices, seed: int) -> Tensor:
    """This rank's shard of a parameter, before any training."""
    parameter, adapter = backbone.module.get_parameter(name), backbone.adapter
    rows = sharding.local_rows(parameter)
    if name in backbone.shared_adapters.sources:
        shared, in_adapter = backbone.shared_adapters.sources[name]
        return converted(shared.read(in_adapter, rows), parameter.dtype, devices, shared.label, in_adapter)
    if is_adapter(name) and not (adapter and adapter.has(name)):
        return initial_value(name, parameter.shape, seed)[rows].to(
            devices.storage, parameter.dtype, copy=True
        )
    return _read(backbone, name, rows, devices)


def _read(backbone: Backbone, name: str, rows: slice, devices: Devices) -> Tensor:
    read_base, adapter = partial(backbone.checkpoint.read, name), backbone.adapter
    stored = read_base(rows) if adapter is None else adapter.value(name, rows, read_base)
    target = quantizer_of(backbone.module, name) or backbone.module.get_parameter(name).dtype
    return converted(
        stored, target, devices, backbone.settings.weights.label, backbone.checkpoint.stored_name(name)
    )


def converted(
    stored: Tensor, target: torch.dtype | Quantizer, devices: Devices, source: str, name: str
) -> Tensor:
    """A copy of `stored`, cast or quantized. It refuses NaN and infinity, with one host sync.

    `source` and `name` are those of the checkpoint and of the tensor, for the error.
    """
    if isinstance(target, Quantizer):
        dtype, rows, width = torch.float32, stored.flatten(0, -2), target.packed_shape[-1]
        result = torch.empty(*stored.shape[:-1], width, dtype=dtype, device=devices.storage)
    else:
        dtype, rows, width = target, stored.reshape(-1, 1), 1
        result = torch.empty(stored.shape, dtype=dtype, device=devices.storage)
    result_rows = result.view(len(rows), width)
    count = max(1, _BLOCK_VALUES // rows.shape[1])
    extremes: list[Tensor] = []
    for start in range(0, len(rows), count):
        # Two steps, since a blocking `to(device, dtype)` casts on the host. CUDA has read pageable memory by the
        # time that a non-blocking copy returns.
        sent = rows[start : start + count].to(devices.compute, non_blocking=devices.compute.type == "cuda")
        block = sent.to(dtype)
        if dtype.is_floating_point:
            extremes += block.aminmax()
        result_rows[start : start + count] = target.pack(block) if isinstance(target, Quantizer) else block
    if extremes and not is_finite(torch.stack(extremes)):
        if is_finite(stored):
            raise UserError(f"{source}: {name} is too large for {dtype}. Use dtype=bf16 or fp32.")
        raise UserError(
            f"{source}: the tensor {name} holds NaN or infinity. "
            "Use an earlier checkpoint of this model, or download it again."
        )
    return result

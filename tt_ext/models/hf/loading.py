"""Fills a model on the meta device with its weights. Each rank keeps only its own shard."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from tt_ext.models.adapters import AttachedAdapter
from tt_ext.models.hf.architecture import set_tensor
from tt_ext.models.hf.checkpoint import Checkpoint
from tt_ext.models.loading import Devices, converted
from tt_ext.models.lora import init_dora_magnitudes, initial_value, is_adapter
from tt_ext.models.quantize import quantizer_of
from tt_ext.runtime import sharding


class Loader:
    def __init__(self, checkpoint: Checkpoint, adapter: AttachedAdapter | None) -> None:
        self.checkpoint, self.model, self.adapter = checkpoint, checkpoint.model, adapter

    def load(self, devices: Devices, seed: int) -> None:
        assign_parameters(self.model, lambda name, _: self._initial_shard(name, devices, seed))
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if buffer.is_meta:
                set_tensor(
                    self.model, name, self.checkpoint.read(name).to(devices.compute, buffer.dtype, copy=True)
                )
        self._finish()

    def reset(self, trainable: dict[str, nn.Parameter], seed: int) -> None:
        for name, parameter in trainable.items():
            shard = sharding.local(parameter)
            shard.copy_(self._initial_shard(name, Devices(shard.device, shard.device), seed))
        self._finish()

    def _finish(self) -> None:
        self.checkpoint.release()
        if self.adapter is None:  # A PEFT adapter has its own magnitudes.
            init_dora_magnitudes(self.model)

    def _initial_shard(self, name: str, devices: Devices, seed: int) -> Tensor:
        parameter = self.model.get_parameter(name)
        rows = sharding.local_rows(parameter)
        if is_adapter(name) and not (self.adapter and self.adapter.has(name)):
            return initial_value(name, parameter.shape, seed)[rows].to(
                devices.storage, parameter.dtype, copy=True
            )
        read_base = partial(self.checkpoint.read, name)
        stored = read_base(rows) if self.adapter is None else self.adapter.value(name, rows, read_base)
        target = quantizer_of(self.model, name) or parameter.dtype
        return converted(stored, target, devices, self.checkpoint.weights.label, name)


def assign_parameters(model: nn.Module, local_shard: Callable[[str, Tensor], Tensor]) -> None:
    """Replaces each parameter, and keeps tied ones tied."""
    new = {
        parameter: nn.Parameter(
            sharding.sharded_like(parameter, local_shard(name, parameter)), parameter.requires_grad
        )
        for name, parameter in model.named_parameters()
    }
    state = {name: new[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}
    model.load_state_dict(state, strict=False, assign=True)


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Those that the checkpoint stores are still on the meta device, and are left there."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not buffer.is_meta:
            set_tensor(model, name, buffer.to(device))

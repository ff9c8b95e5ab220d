"""torch.compile and FSDP2 for any decoder. Apply them in that order, so that FSDP's hooks stay outside the graph."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from tt_ext.compat.pytorch import allow_recompiles
from tt_ext.config.schema import Config


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    """Each block's `forward` gains an argument `compiled`, with which the guard can still run it eagerly."""
    for block in blocks:
        block.forward = _switchable(block.forward, compiled(block.forward))


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A graph is needed for each model, for training and validation, and for a first block whose input has no gradient.
    allow_recompiles(32)
    return torch.compile(forward, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"), dynamic=True)


def _switchable(eager: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, compiled: bool = True, **kwargs: Any) -> Any:
        return (fast if compiled else eager)(*args, **kwargs)

    return forward


def shard(
    root: nn.Module, units: Sequence[nn.Module], mesh: DeviceMesh, config: Config, cast_to: torch.dtype | None
) -> None:
    """`root` stays gathered after its forward pass, so that the loss can use the head that it holds.

    `cast_to` is the compute dtype of a model with fp32 master weights.
    """
    offload = CPUOffloadPolicy() if config.fsdp_cpu_offload and mesh.device_type != "cpu" else OffloadPolicy()
    precision = MixedPrecisionPolicy()
    if cast_to is not None:
        # Inputs are not cast, since the guard's fp32 mode passes fp32 hidden states.
        precision = MixedPrecisionPolicy(cast_to, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "offload_policy": offload, "mp_policy": precision}
    for unit in units:
        fully_shard(unit, reshard_after_forward=config.fsdp_reshard_after_forward, **options)
    fully_shard(root, reshard_after_forward=False, **options)


def offloading_activations(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    """Around a checkpointed block, whose inputs are all that it saves."""
    if not config.enable_activation_offloading:
        return nullcontext()
    return torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda")


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    was_training = root.training
    root.eval()
    with torch.no_grad():
        yield
    root.train(was_training)
    # FSDP reshards the root in the backward pass, and there has been none.
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def keeping_gathered(root: nn.Module, config: Config) -> Iterator[None]:
    units = [module for module in root.modules() if isinstance(module, FSDPModule) and module is not root]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    yield
    for unit in units:
        unit.set_reshard_after_forward(config.fsdp_reshard_after_forward, recurse=False)

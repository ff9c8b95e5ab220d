"""torch.compile and FSDP2 for any decoder. Apply them in that order, so that FSDP's hooks stay outside the graph."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from tt_ext.config.blocks import ModelConfig
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.torch_internals import allow_recompiles, compile_as_unsharded, compiling_for_any_length


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    """Each block's `forward` gains an argument `compiled`, with which the guard can still run it eagerly."""
    for block in blocks:
        block.forward = _switchable(block.forward, compiled(block.forward))


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A graph is needed for each model, for training and validation, and for a first block whose input has no gradient.
    allow_recompiles(32)
    graph = torch.compile(forward, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"), dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with compiling_for_any_length():
            return graph(*args, **kwargs)

    return run


def _switchable(eager: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, compiled: bool = True, **kwargs: Any) -> Any:
        return (fast if compiled else eager)(*args, **kwargs)

    return forward


def sharding_of(model: nn.Module, sharding: Sharding | None) -> Sharding | None:
    """None if every rank holds all of the model, which then needs no FSDP."""
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    return sharding if sharding is not None and (is_trained or not sharding.replicates_frozen) else None


def shard(
    root: nn.Module,
    units: Sequence[nn.Module],
    sharding: Sharding,
    config: ModelConfig,
    cast_to: torch.dtype | None,
) -> None:
    """`root` stays gathered after its forward pass, so that the loss can use the head that it holds.

    `cast_to` is the compute dtype of a model with fp32 master weights.
    """
    mesh = sharding.mesh
    offload = CPUOffloadPolicy() if config.fsdp_cpu_offload and mesh.device_type != "cpu" else OffloadPolicy()
    precision = MixedPrecisionPolicy()
    if cast_to is not None:
        # Inputs are not cast, since the guard's fp32 mode passes fp32 hidden states.
        precision = MixedPrecisionPolicy(cast_to, torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {"mesh": mesh, "offload_policy": offload, "mp_policy": precision}
    if sharding.replicates_frozen:
        options["ignored_params"] = {
            parameter for parameter in root.parameters() if not parameter.requires_grad
        }
        units = [unit for unit in units if any(parameter.requires_grad for parameter in unit.parameters())]
    for unit in units:
        fully_shard(unit, reshard_after_forward=_reshards_after_forward(sharding, config), **options)
    fully_shard(root, reshard_after_forward=False, **options)
    if config.compile:
        compile_as_unsharded(root)


def _reshards_after_forward(sharding: Sharding | None, config: ModelConfig) -> bool:
    return config.fsdp_reshard_after_forward and not (sharding is not None and sharding.keeps_gathered)


def set_gradient_sync(root: nn.Module, sharding: Sharding | None, has_adapters: bool, is_last: bool) -> None:
    """Puts off to a step's last micro-batch whatever communication can wait."""
    if sharding is None:
        return
    assert isinstance(root, FSDPModule)
    if has_adapters:
        # Adapters' gradients are small enough to wait unsharded.
        root.set_requires_gradient_sync(is_last)
    elif sharding.replicas > 1:
        # Full gradients are sharded after each micro-batch, but cross between the replicas only once.
        root.set_requires_all_reduce(is_last)
    if sharding.keeps_gathered:
        # The last backward pass must reshard, or the next step would run on the weights from before the update.
        root.set_reshard_after_backward(is_last)


def offloading_activations(config: ModelConfig, device: torch.device) -> AbstractContextManager[Any]:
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
def keeping_gathered(root: nn.Module, sharding: Sharding | None, config: ModelConfig) -> Iterator[None]:
    units = [module for module in root.modules() if isinstance(module, FSDPModule) and module is not root]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    yield
    for unit in units:
        unit.set_reshard_after_forward(_reshards_after_forward(sharding, config), recurse=False)

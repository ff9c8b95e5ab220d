"""torch.compile, activation checkpointing and FSDP2. Compile first, so that FSDP's hooks stay outside the graph."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.utils.checkpoint import checkpoint

from tt_ext.config.blocks import ModelConfig
from tt_ext.errors import UserError
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding, is_nf4
from tt_ext.runtime.torch_internals import allow_recompiles, compile_as_unsharded, compiling_for_any_length


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    # A graph is needed for each model, for training and validation, and for a first block whose input has no gradient.
    allow_recompiles(32)
    graph = torch.compile(forward, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"), dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        with compiling_for_any_length():
            return graph(*args, **kwargs)

    return run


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

    With `cast_to`, FSDP2 casts every parameter to that dtype, and reduces gradients in fp32.
    """
    if sharding.replicas > 1 and not sharding.replicates_frozen and any(map(is_nf4, root.parameters())):
        raise UserError(
            f"torchtune cannot shard the NF4 tensors of `{config.key}` under HSDP. "
            "Add frozen_weights=replicate, or fsdp_shard_size=null."
        )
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


def run_block(
    run: Callable[..., Any], inputs: Sequence[Tensor], config: ModelConfig, mode: ExecutionMode
) -> Any:
    """With activation checkpointing if that is on. `inputs` are then all that is saved, and may be offloaded."""
    offloads = config.enable_activation_offloading
    checkpoints = config.enable_activation_checkpointing or offloads or mode.needs_checkpointing
    if not (checkpoints and torch.is_grad_enabled()):
        return run(*inputs)
    with torch.autograd.graph.save_on_cpu(pin_memory=inputs[0].is_cuda) if offloads else nullcontext():
        return checkpoint(run, *inputs, use_reentrant=False)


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

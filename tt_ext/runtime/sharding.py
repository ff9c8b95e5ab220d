"""How weights are laid out over the ranks, and helpers for tensors that FSDP2 may have sharded along dim 0."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torchao.dtypes.nf4tensor import NF4Tensor

from tt_ext.runtime.torchtune_internals import gather_nf4


@dataclass(frozen=True)
class Sharding:
    # [ranks], or for HSDP [replicas, ranks that share a replica].
    mesh: DeviceMesh
    # Every rank holds all frozen weights, and gathers the trained ones once a step, not once a micro-batch.
    replicates_frozen: bool = False

    @property
    def shard_size(self) -> int:
        """How many ranks share one copy of the sharded weights."""
        return self.mesh.shape[-1]

    @property
    def replicas(self) -> int:
        return self.mesh.size() // self.shard_size

    @property
    def keeps_gathered(self) -> bool:
        """Whether the trained weights stay gathered until a step's last backward pass."""
        return self.replicates_frozen and self.shard_size > 1


def describe(replicates_frozen: bool, shard_size: int, ranks: int) -> str:
    """For the run's log and the planner's output."""
    over = f"{ranks} ranks"
    if shard_size < ranks:
        over = f"each of {ranks // shard_size} groups of {shard_size} (HSDP)"
    if replicates_frozen:
        return (
            f"Each rank holds all frozen weights. Trained weights are sharded over {over}, "
            "and gathered once a step."
        )
    return (
        f"All weights are sharded over {over}, and gathered again for each micro-batch, "
        "so fewer and larger micro-batches are faster."
    )


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, as a detached view."""
    if isinstance(tensor, DTensor):
        # This runs for every gradient while the GPU waits. Without autograd, it skips DTensor's slow dispatch.
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.detach()


def local_rows(tensor: Tensor) -> slice:
    """The slice of dim 0 that this rank holds."""
    if not isinstance(tensor, DTensor):
        return slice(None)
    mesh = tensor.device_mesh
    shard_dim = mesh.ndim - 1  # Under HSDP, the mesh's first dimension replicates.
    index, length = mesh.get_local_rank(shard_dim), math.ceil(tensor.shape[0] / mesh.size(shard_dim))
    return slice(index * length, (index + 1) * length)


def sharded_like(template: Tensor, shard: Tensor) -> Tensor:
    """Wraps this rank's shard in a DTensor with the layout of `template`, if that is one."""
    if not isinstance(template, DTensor):
        return shard
    spec = (template.device_mesh, template.placements)
    dtensor = DTensor.from_local(shard, *spec, shape=template.shape, stride=template.stride())
    return dtensor.to(shard.device)  # from_local moves it to the mesh's device, even when FSDP offloads it.


def whole(tensor: Tensor) -> Tensor:
    """The full tensor, gathered and dequantized from NF4. This is a collective: every rank must call it."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type)
        tensor = gather_nf4(tensor) if is_nf4(tensor) else tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.get_original_weight() if isinstance(tensor, NF4Tensor) else tensor


def is_nf4(tensor: Tensor) -> bool:
    return isinstance(local(tensor), NF4Tensor)


def in_batches(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Groups tensors into contiguous CPU batches, so that a writer holds one file's worth at a time."""
    batch: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if batch and tensor.nbytes + sum(other.nbytes for other in batch.values()) > most_bytes:
            yield batch
            batch = {}
        batch[name] = tensor.cpu().contiguous()
    if batch:
        yield batch

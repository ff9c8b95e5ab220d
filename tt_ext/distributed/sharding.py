"""How the models' weights are laid out over the ranks. training/preflight/memory.py chooses it."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh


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

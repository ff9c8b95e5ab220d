"""The device, and the ranks that train together."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tt_ext.errors import UserError

T = TypeVar("T")

# One rank may download, tokenise or export for hours while the others wait.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class World:
    """One process with no launcher, unless `mesh` is set."""

    device: torch.device
    rank: int = 0
    size: int = 1
    mesh: DeviceMesh | None = None
    hosts: dist.ProcessGroup | None = None  # gloo: agreeing through it never waits for a GPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a tensor on the device over all ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def sum_counts(self, counts: Sequence[int]) -> list[int]:
        totals = torch.tensor(counts, device="cpu")
        if self.size > 1:
            dist.all_reduce(totals, group=self.hosts)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank while the others wait for its result."""
        result: list[Any] = [work() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.hosts)
        return result[0]

    def barrier(self) -> None:
        self.sum_counts([0])


def under_launcher() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


@functools.cache
def launcher_store() -> dist.Store:
    """The launcher's key-value store, which works before and after the process group does."""
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"tt_ext/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


@contextmanager
def join_world(device_name: str | None) -> Iterator[World]:
    device = pick_device(device_name)
    if not under_launcher():
        yield World(device)
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    ours = not dist.is_initialized()
    if ours:
        backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=launcher_store(), rank=rank, world_size=size)
    hosts: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
    world = World(device, rank, size, init_device_mesh(device.type, (size,)), hosts)
    yield world
    # Not on an error: the other ranks may be inside a collective, and shutting down would wait for them.
    world.barrier()
    if ours:
        dist.destroy_process_group()


def pick_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdigit()):
        raise UserError(f"device is '{name}', but tt_ext runs on cuda, cuda:N or cpu.")
    if not torch.cuda.is_available():
        raise UserError(
            f"device is '{name}', but torch sees no GPU. Check `nvidia-smi`, or add device=cpu dtype=fp32."
        )
    number = int(os.environ.get("LOCAL_RANK", index or 0))
    if number >= torch.cuda.device_count():
        raise UserError(
            f"GPU {number} is needed, but this machine shows {torch.cuda.device_count()}. "
            "Lower --nproc_per_node, or check device and CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(number)
    return torch.device("cuda", number)

"""The device, and the ranks that train together."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tt_ext.errors import UserError
from tt_ext.runtime.exits import is_command
from tt_ext.runtime.launcher import (
    ask_store,
    choose_gloo_interface,
    launcher_store,
    new_connection,
    start_attempt,
    under_launcher,
)
from tt_ext.runtime.logging import flush_warnings
from tt_ext.runtime.watchdog import Watchdog

T = TypeVar("T")

# One rank may download, tokenise or export for hours while the others wait. Only the watchdog can tell that
# from a hang, so the process group's timeout must be much longer than the watchdog's.
_COLLECTIVE_TIMEOUT = timedelta(hours=24)
_MIN_START_SECONDS = 120  # Ranks finish importing at different times, however short the hang timeout is.

_watchdogs: list[Watchdog] = []  # One for each `join_world` that is open, the innermost last.


@dataclass(frozen=True)
class World:
    """This rank's device and process groups. `mesh` is None for a single process with no launcher."""

    device: torch.device
    rank: int = 0
    size: int = 1
    mesh: DeviceMesh | None = None
    cpu_group: dist.ProcessGroup | None = None  # Gloo, so its collectives never wait for a GPU.
    watchdog: Watchdog = field(default_factory=Watchdog, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a tensor on the device over all ranks, in place."""
        if self.size > 1:
            with self.watchdog.waiting():
                dist.all_reduce(tensor)
        return tensor

    def sum_counts(self, counts: Sequence[int]) -> list[int]:
        totals = torch.tensor(counts, device="cpu")
        if self.size > 1:
            with self.watchdog.waiting():
                dist.all_reduce(totals, group=self.cpu_group)
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self.watchdog.waiting():
                dist.all_gather_object(values, value, group=self.cpu_group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 while the others wait for its result. A `UserError` is raised on every rank."""
        if self.size == 1:
            return work()
        try:
            result = work() if self.is_main else None
        except UserError as error:
            self._broadcast((None, str(error)))
            raise
        result, message = self._broadcast((result, None))
        if message is not None:
            raise UserError(message)
        return result  # type: ignore[return-value]

    def _broadcast(self, value: Any) -> Any:
        values = [value]
        with self.watchdog.waiting():
            dist.broadcast_object_list(values, src=0, group=self.cpu_group)
        return values[0]

    def barrier(self) -> None:
        self.sum_counts([0])

    @property
    def local_size(self) -> int:
        """The ranks on this node."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size))

    def ranks_per_node(self) -> int:
        """All ranks count as one node if the nodes differ in size. This is a collective."""
        counts = set(self.gather(self.local_size))
        return count if len(counts) == 1 and self.size % (count := counts.pop()) == 0 else self.size

    def mesh_for(self, shard_size: int) -> DeviceMesh:
        """FSDP2's mesh, in which each `shard_size` consecutive ranks share one replica. This is a collective."""
        assert self.mesh is not None
        if shard_size == self.size:
            return self.mesh
        ranks = torch.arange(self.size, device="cpu").view(-1, shard_size)
        groups = [
            _own_subgroup(dist.group.WORLD, tuple(map(tuple, members.tolist())))
            for members in (ranks.T, ranks)
        ]
        self.watchdog.groups = [*self.watchdog.groups, *groups]
        return DeviceMesh.from_group(
            groups, self.mesh.device_type, ranks, mesh_dim_names=("replicate", "shard")
        )


@contextmanager
def join_world(device_name: str | None, hang_timeout_minutes: float | None = None) -> Iterator[World]:
    """Sets up the device and process groups. With a timeout, `world.watchdog` ends a job that hangs."""
    device = pick_device(device_name)
    if not under_launcher():
        with _watched(0, 1, hang_timeout_minutes) as watchdog:
            yield World(device, watchdog=watchdog)
        return
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    hang_timeout = timedelta(minutes=hang_timeout_minutes or 0)
    timeout = _COLLECTIVE_TIMEOUT + hang_timeout
    owns_group = not dist.is_initialized()
    if owns_group:
        start_attempt(rank, size, max((hang_timeout or timeout).total_seconds(), _MIN_START_SECONDS))
    with _watched(rank, size, hang_timeout_minutes) as watchdog:
        if owns_group:
            store = launcher_store()
            store.set_timeout(timeout)
            choose_gloo_interface(store, rank, size)
            backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        cpu_group = gloo_group("training", timeout)
        mesh = init_device_mesh(device.type, (size,))
        watchdog.groups = [cpu_group, mesh.get_group()]
        world = World(device, rank, size, mesh, cpu_group, watchdog)
        try:
            yield world
        except UserError:
            if owns_group and not is_command() and _all_ranks_fail(size):
                watchdog.groups = []
                _destroy_groups()
            raise
        # An error skips this shutdown, which would block on ranks that are still inside a collective.
        world.barrier()
        flush_warnings()
        world.barrier()  # Flushing warnings needs the store, which may close when rank 0 exits.
    watchdog.groups = []
    if owns_group:
        _destroy_groups()


def _destroy_groups() -> None:
    dist.destroy_process_group()
    _gloo_group.cache_clear()
    _own_subgroup.cache_clear()


def _all_ranks_fail(size: int) -> bool:
    """Whether the others get here soon too, so that none is inside a collective."""

    def wait() -> bool:
        store = launcher_store(new_connection())
        if store.add("failed", 1) == size:
            store.set("all_failed", "")
        store.wait(["all_failed"])
        return True

    return ask_store(wait, False)


def gloo_group(purpose: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    """All ranks, in a group for that purpose alone. The first call for a purpose is a collective."""
    return _gloo_group(dist.group.WORLD, purpose, timeout)


# Each group has threads of its own, so later runs under the same default group use these groups again.
@functools.cache
def _gloo_group(_default_group: object, _purpose: str, timeout: timedelta | None) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


@functools.cache
def _own_subgroup(_default_group: object, members: tuple[tuple[int, ...], ...]) -> Any:
    # `init_device_mesh` would give these groups torch's default timeout, which an export can outlast.
    return dist.new_subgroups_by_enumeration(list(map(list, members)), timeout=_COLLECTIVE_TIMEOUT)[0]


@contextmanager
def _watched(rank: int, size: int, minutes: float | None) -> Iterator[Watchdog]:
    # The work inside a nested `join_world` reports to the inner watchdog only.
    with _watchdogs[-1].paused() if _watchdogs else nullcontext():
        _watchdogs.append(watchdog := Watchdog())
        try:
            with watchdog.watching(rank, size, minutes):
                yield watchdog
        finally:
            _watchdogs.pop()


def pick_device(name: str | None) -> torch.device:
    if name != "cpu" and not torch.cuda.is_available() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        _check_driver()  # With no device named, the run would otherwise go on slowly on the CPU.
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


def _check_driver() -> None:
    """`nvidia-smi` looks healthy on a driver that is too old for torch's CUDA build. Only torch can tell."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        if found := re.search(r"driver on your system is too old \(found version (\d+)\)", str(error)):
            major, minor = divmod(int(found[1]) // 10, 100)
            raise UserError(
                f"The NVIDIA driver is too old for this torch: it supports CUDA up to {major}.{minor}, and torch "
                f"{torch.__version__} was built for CUDA {torch.version.cuda}. Install a build of torch for CUDA "
                f"{major}, update the driver, or add device=cpu dtype=fp32."
            ) from error

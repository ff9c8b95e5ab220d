"""Runs code on tensors that have shapes but no values, and counts their memory with torch's tracker."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils.flop_counter import flop_registry

_CPU = torch.device("cpu")


class _NoModules(nullcontext[None]):
    """A stand-in for MemTracker's module tracker that tracks nothing."""

    is_bw = False

    def register_user_hooks(self, *_hooks: Any) -> None:
        pass

    clear_user_hooks = register_user_hooks


class Meter(MemTracker):
    """A MemTracker that also counts FLOPs. Per-module tracking is off, as it allows only one call of a module."""

    def __init__(self) -> None:
        super().__init__()
        self._mod_tracker: Any = _NoModules()
        self.operations = 0  # FLOPs of matrix multiplications
        self._peak_bytes = 0
        self.is_paused = False

    @property
    def allocated(self) -> int:
        return self._curr_mem_snap.get(_CPU, {}).get("Total", 0)

    def take_peak(self) -> int:
        """The peak bytes allocated since the last call."""
        peak, self._peak_bytes = max(self._peak_bytes, self.allocated), 0
        return peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused or func is torch.ops.prim.device.default:  # Most calls only ask for the device.
            return func(*args, **kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if result is not NotImplemented and func._overloadpacket in flop_registry:
            self.operations += flop_registry[func._overloadpacket](*args, **kwargs or {}, out_val=result)
        return result

    def _update_peak_stats(self, _state: Any) -> None:
        self._peak_bytes = max(self._peak_bytes, self.allocated)

    def _register_global_optimizer_hook(self) -> None:
        pass


@contextmanager
def metered_fakes() -> Iterator[Meter]:
    meter, propagate = Meter(), ShardingPropagator._propagate_tensor_meta_non_cached

    def unmetered(*args: Any) -> Any:
        """Hides DTensor's shape inference from the meter: it runs operations on fake unsharded tensors."""
        with mock.patch.object(meter, "is_paused", True):
            return propagate(*args)

    with (
        mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unmetered),
        FakeTensorMode(allow_non_fake_inputs=True),
        meter,
    ):
        yield meter


@contextmanager
def fake_mesh(ranks: int) -> Iterator[DeviceMesh | None]:
    """A mesh in which this process is rank 0 and collectives do nothing. No real process group may exist."""
    if ranks == 1:
        yield None
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()

"""Runs code on tensors that have shapes but no values, and counts their memory."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

_CPU = torch.device("cpu")
_meters: list["Meter"] = []


class TooManyOperators(Exception):
    pass


class _Uncacheable(Exception):
    pass


class _ShapeCache:
    """Runs an operator on fake tensors. A model repeats the same calls, and torch's own cache is slow to look up."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self.mode = mode
        # Each function makes a cached call's result from its arguments.
        self._results: dict[Any, Callable[[Any], Any]] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            key = func, self._key(args), tuple(kwargs), self._key(list(kwargs.values()))
        except _Uncacheable:
            return func(*args, **kwargs)
        if key in self._results:
            return self._results[key](args)
        result = func(*args, **kwargs)
        if func.namespace == "aten" and torch.Tag.inplace_view not in func.tags:
            with suppress(_Uncacheable):
                self._results[key] = self._maker(result, args, kwargs)
        return result

    def _key(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._key, value))
        if not isinstance(value, Tensor):
            if isinstance(value, UntypedStorage | torch.ScriptObject | torch.SymInt):
                raise _Uncacheable
            return type(value), value
        # The fake mode computes with the values of constants, such as an optimizer's step count.
        if not isinstance(value, FakeTensor) or value.constant is not None or value.fake_device != _CPU:
            raise _Uncacheable
        return value.shape, value.stride(), value.storage_offset(), value.dtype

    def _maker(self, result: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], Any]:
        if isinstance(result, list | tuple):
            kind, makers = type(result), [self._maker(part, args, kwargs) for part in result]
            return lambda args: kind([make(args) for make in makers])
        if result is None:
            return lambda _args: None
        if not isinstance(result, Tensor):
            raise _Uncacheable
        shape, stride, offset, dtype = self._key(result)
        if args and result is args[0]:
            return lambda args: args[0]
        storage = result.untyped_storage()
        viewed = [
            x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.untyped_storage() is storage
        ]
        if viewed and (viewed[0] is not args[0] or any(result is x for x in viewed)):
            raise _Uncacheable
        if not viewed and offset:
            raise _Uncacheable
        is_view = bool(viewed)

        def make(args: Any) -> Tensor:
            with in_kernel_invocation_manager(self.mode):
                meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
                if is_view:  # Not by a view operator: autograd may be holding that tensor's lock.
                    meta.set_(args[0].untyped_storage(), offset, shape, stride)
            return FakeTensor(self.mode, meta, _CPU)

        return make


class Meter(TorchDispatchMode):
    """Counts the bytes of the storages that operators return. torch's MemTracker does too, but slowly."""

    def __init__(self, mode: FakeTensorMode, max_operators: float) -> None:
        super().__init__()
        self._cache, self._operators_left = _ShapeCache(mode), max_operators
        self.allocated = 0
        self.operations = 0  # FLOPs of matrix multiplications
        self._peak, self._is_paused = 0, False
        self._sizes: dict[int, int] = {}  # by the storage's id

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo compiles nothing while this mode is active."""
        return True

    def take_peak(self) -> int:
        """The peak bytes allocated since the last call."""
        peak, self._peak = max(self._peak, self.allocated), 0
        return peak

    def hold_briefly(self, size: int) -> None:
        """As if that many bytes were allocated and freed."""
        self._peak = max(self._peak, self.allocated + size)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with mock.patch.object(self, "_is_paused", True):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # Most calls ask only for this.
        if DTensor in types:
            return NotImplemented  # It comes back with its local tensors.
        if func is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # As the real one does. The fake one makes a copy.
        if func is torch.ops.aten.detach.default and not isinstance(args[0], FakeTensor) and args[0].is_meta:
            with no_dispatch():  # Making a fake tensor of each parameter that is not allocated yet is slow.
                return func(*args)
        if self._is_paused:
            return func(*args, **kwargs or {})
        self._operators_left -= 1
        if self._operators_left < 0:
            raise TooManyOperators
        result = self._cache.run(func, args, kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, FakeTensor) and tensor.fake_device == _CPU:
                self._count(tensor.untyped_storage())
        self.operations += flops_of(func.overloadpacket, args, kwargs or {}, result)
        return result

    def _count(self, storage: UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.allocated += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.hold_briefly(0)

    def _forget(self, key: int) -> None:
        self.allocated -= self._sizes.pop(key)


def flops_of(operator: Any, args: Any, kwargs: Any, result: Any) -> int:
    return flop_registry[operator](*args, **kwargs, out_val=result) if operator in flop_registry else 0


def active_meter() -> Meter:
    return _meters[-1]


@contextmanager
def metered_fakes(max_operators: float = math.inf) -> Iterator[Meter]:
    """Raises `TooManyOperators` after that many calls of operators."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    meter = Meter(mode, max_operators)
    propagate, resize = ShardingPropagator._propagate_tensor_meta_non_cached, UntypedStorage.resize_

    def unmetered(*args: Any) -> Any:
        """Hides DTensor's shape inference from the meter: it runs operations on fake unsharded tensors."""
        with meter.paused():
            return propagate(*args)

    def metered_resize(storage: UntypedStorage, size: int) -> None:
        """This is how FSDP frees and gathers weights, and it is no operator."""
        resize(storage, size)
        if id(storage) in meter._sizes:
            meter._count(storage)

    _meters.append(meter)
    try:
        with (
            mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unmetered),
            mock.patch.object(UntypedStorage, "resize_", metered_resize),
            mode,
            meter,
        ):
            yield meter
    finally:
        _meters.pop()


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

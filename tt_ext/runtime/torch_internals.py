"""Private names of torch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import callback_handler
from torch.distributed.fsdp import FSDPModule
from torch.fx.experimental import _config as shape_config


def norms(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def multiply_(tensors: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(tensors, factor)


def allow_recompiles(count: int) -> None:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)


@contextmanager
def compiling_for_any_length() -> Iterator[None]:
    """Around each call of a function that is compiled with dynamic shapes.

    It makes Python floats constants. Otherwise LoRA's scaling would be a CPU tensor, which needs a C++ kernel in a
    GPU's graph. It also turns off duck shaping, which gives one symbol to sizes that are equal in the first batch.
    A full pack's length equals its length rounded up to whole blocks, so a shorter pack would compile again.
    """
    with (
        torch._dynamo.config.patch(specialize_float=True),
        cast(Any, shape_config).patch(use_duck_shape=False),
    ):
        yield


def compile_as_unsharded(root: torch.nn.Module) -> None:
    """For FSDP2 modules whose hooks are outside the compiled graphs.

    With dynamic shapes, Dynamo makes the integers of a module that FSDP manages symbolic, such as its head dim.
    Kernels are then built for any head dim, and flex attention with grouped queries fails to compile.
    """
    for module in root.modules():
        vars(module).pop("_is_fsdp_managed_module", None)


def watch_compiles(on_start: Callable[[object], None], on_end: Callable[[object], None]) -> None:
    """Does nothing if these callbacks are registered already."""
    if on_start not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(on_start)
        callback_handler.register_end_callback(on_end)


def stop_watching_compiles(on_start: Callable[[object], None], on_end: Callable[[object], None]) -> None:
    if on_start in callback_handler.start_callbacks:
        callback_handler.remove_start_callback(on_start)
        callback_handler.remove_end_callback(on_end)


def allow_expanded_graph_outputs() -> None:
    """Before torch 2.13, backward copies a gradient into its output's strides, which fails if one is zero."""
    from torch._functorch import config

    if torch.__version__ < "2.13":
        config.guess_tangent_strides_as_outputs = False


def kernel_limit_errors() -> tuple[type[BaseException], ...]:
    """What inductor and Triton raise for a kernel that they cannot build or launch on this device."""
    from torch._inductor import exc, select_algorithm
    from torch._inductor.runtime import triton_compat, triton_heuristics

    return (
        triton_compat.OutOfResources,
        triton_compat.PTXASError,
        triton_heuristics.NoTritonConfigsError,
        select_algorithm.NoValidChoicesError,
        exc.LoweringException,
        exc.TritonMissing,
        exc.GPUTooOldForTriton,
        exc.InvalidCxxCompiler,
        exc.CppCompileError,
    )


def cpu_allocations(work: Callable[[], object]) -> list[int]:
    """The bytes of each allocation while `work` runs, in order; a release is negative."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Its log says when it starts, and that it finds no GPU.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profiler:
        work()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def collectives_started(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has started in the group. It is safe to call from any thread."""
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # Some process group back ends keep no such count.
        return 0


@contextmanager
def without_fsdp_hooks(module: nn.Module) -> Iterator[None]:
    """With all weights gathered and no gradient, the hooks only make FSDP2's own CUDA streams wait for ours.

    That pulls those streams into the capture of a CUDA graph, which then fails because they never rejoin it.
    """
    saved = []
    for unit in module.modules():
        if not isinstance(unit, FSDPModule):
            continue
        state: Any = unit._get_fsdp_state()
        handles = {
            "_forward_pre_hooks": state._pre_forward_hook_handle,
            "_forward_hooks": state._post_forward_hook_handle,
        }
        for name, handle in handles.items():
            hooks = getattr(unit, name)
            saved.append((unit, name, hooks))
            setattr(unit, name, type(hooks)((key, hook) for key, hook in hooks.items() if key != handle.id))
    try:
        yield
    finally:
        for unit, name, hooks in saved:
            setattr(unit, name, hooks)

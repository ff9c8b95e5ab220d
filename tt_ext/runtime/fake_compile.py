"""torch.compile for fake tensors: a graph takes the memory that Inductor's code for it would take, and runs nothing.

Dynamo and AOTAutograd are the real ones, with Inductor's decompositions and partitioner, so they decide what a layer
saves for the backward pass. Only the generation of code is replaced: it needs the GPU, and takes minutes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._pytree import tree_leaves

from tt_ext.runtime.fake_run import Meter, active_meter, flops_of

aten, prims = torch.ops.aten, torch.ops.prims
_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.var_mean, aten.any}
# With the operators that are tagged as pointwise, these are computed inside the kernel that reads their result.
_FUSED = {
    aten._to_copy,
    aten.cat,
    aten.clone,
    aten.constant_pad_nd,
    aten.copy,
    aten.embedding,
    aten.full,
    aten.gather,
    aten.index,
    aten.scalar_tensor,
    aten.select_scatter,
    aten.slice_scatter,
    prims.convert_element_type,
    prims.iota,
}
BACKEND = "tt_ext_fake_inductor"


@torch._dynamo.register_backend(name=BACKEND)
def _backend(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    def partition(joint: fx.GraphModule, joint_inputs: Any, **options: Any) -> Any:
        return min_cut_rematerialization_partition(joint, joint_inputs, compiler="inductor", **options)

    compile_graph = aot_autograd(
        fw_compiler=_Graph, partition_fn=partition, decompositions=select_decomp_table()
    )
    with unset_fake_temporarily():  # Dynamo has a fake mode of its own.
        return compile_graph(graph, inputs)


class _Call(NamedTuple):
    """Buffers are known by the ids of their storages."""

    reads: set[int]
    writes: set[int]
    is_fusible: bool


class _Kernel(NamedTuple):
    writes: set[int]
    frees: set[int]  # those that no later kernel reads


class _Schedule(NamedTuple):
    kernels: list[_Kernel]
    sizes: dict[int, int]
    inputs: list[int | None]
    outputs: list[Any]  # a `_View` for each tensor
    flops: int


class _View(NamedTuple):
    buffer: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # the arguments of `as_strided`


class _Graph:
    """A forward or backward graph."""

    def __init__(self, graph: fx.GraphModule, _inputs: Sequence[Any]) -> None:
        self.graph, self.schedules = graph, dict[tuple[Any, ...], _Schedule]()
        self._boxed_call = True  # It gets its inputs in a list, and so can free saved activations as it goes.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        meter, shapes = active_meter(), tuple(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if shapes not in self.schedules:
            with meter.paused():
                self.schedules[shapes] = _schedule(self.graph, inputs)
        return _replay(self.schedules[shapes], inputs, meter)


def _replay(schedule: _Schedule, inputs: list[Any], meter: Meter) -> list[Any]:
    """Only the outputs become tensors, since making a fake tensor is slow."""
    tensors = {buffer: x for buffer, x in zip(schedule.inputs, inputs, strict=True) if buffer is not None}
    inputs.clear()
    dtypes = {out.buffer: out.dtype for out in schedule.outputs if isinstance(out, _View)}
    temporary: dict[int, int] = {}
    for kernel in schedule.kernels:
        for buffer in kernel.writes:
            size = schedule.sizes[buffer]
            if buffer in dtypes:
                tensors[buffer] = torch.empty(size // dtypes[buffer].itemsize, dtype=dtypes[buffer])
            else:
                temporary[buffer] = size
        meter.hold_briefly(sum(temporary.values()))
        for buffer in kernel.frees:
            temporary.pop(buffer, None)
            tensors.pop(buffer, None)
    meter.operations += schedule.flops
    return [_view(tensors[out.buffer], out) if isinstance(out, _View) else out for out in schedule.outputs]


def _view(base: Tensor, view: _View) -> Tensor:
    if base.dtype != view.dtype:
        base = base.as_strided((base.untyped_storage().nbytes() // base.itemsize,), (1,), 0).view(view.dtype)
    return base.as_strided(*view.layout)


def _schedule(graph: fx.GraphModule, inputs: list[Any]) -> _Schedule:
    """Inductor stores only the results of reductions, the graph's outputs, and what library kernels read and write."""
    interpreter = fx.Interpreter(graph, garbage_collect_values=False)
    outputs = interpreter.run(*inputs)
    values, sizes, flops = interpreter.env, dict[int, int](), 0

    def buffers(value: Any) -> set[int]:
        storages = [x.untyped_storage() for x in tree_leaves(value) if isinstance(x, Tensor)]
        sizes.update({id(storage): storage.nbytes() for storage in storages})
        return set(map(id, storages))

    calls, known, stored = [], buffers(inputs), buffers([inputs, outputs])
    for node in graph.graph.nodes:
        reads, writes = buffers([values[x] for x in node.all_input_nodes]), buffers(values[node]) - known
        known |= writes
        if node.op != "call_function" or not writes:  # A view writes nothing.
            continue
        operator = getattr(node.target, "overloadpacket", None)
        is_elementwise = operator in _FUSED or torch.Tag.pointwise in getattr(node.target, "tags", ())
        calls.append(_Call(reads, writes, is_elementwise or operator in _REDUCTIONS))
        if operator in _REDUCTIONS:
            stored |= writes
        elif not is_elementwise:
            stored |= reads | writes
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.get)
            flops += flops_of(operator, args, kwargs, values[node])
    kernels, needed = [], buffers(outputs)
    for call in reversed(_fuse(calls, stored)):
        kernels.append(_Kernel(call.writes, (call.reads | call.writes) - needed))
        needed |= call.reads
    return _Schedule(
        kernels[::-1],
        sizes,
        [id(x.untyped_storage()) if isinstance(x, Tensor) else None for x in inputs],
        [
            _View(id(x.untyped_storage()), x.dtype, (x.shape, x.stride(), x.storage_offset()))
            if isinstance(x, Tensor)
            else x
            for x in outputs
        ],
        flops,
    )


def _fuse(calls: list[_Call], stored: set[int]) -> list[_Call]:
    """Groups operations into kernels, as Inductor would.

    A result that is not in `stored` is computed inside each kernel that reads it. A stored one is fused with the
    kernel that reads it, if both are fusible. No kernel overwrites an input here. Inductor's can, but that saves
    nothing in the first step, where autotuning copies the input.
    """
    # For each result that is not stored: the buffers that it is computed from.
    sources: dict[int, set[int]] = {}
    fused: list[_Call] = []
    for call in calls:
        reads = set[int]().union(*(sources.get(buffer, {buffer}) for buffer in call.reads))
        if not call.writes & stored:
            sources |= dict.fromkeys(call.writes, reads)
            continue
        writes = set(call.writes)
        for index in reversed(range(len(fused))):
            earlier = fused[index]
            if earlier.is_fusible and earlier.writes & reads:
                if call.is_fusible:
                    reads, writes = reads | earlier.reads, writes | earlier.writes
                    del fused[index]
                else:  # A library kernel needs its result, so it cannot run any later.
                    fused[index] = earlier._replace(is_fusible=False)
        fused.append(_Call(reads, writes, call.is_fusible))
    return fused

"""Compiles flex attention for a given GPU architecture, on a machine with no GPU.

It permanently patches the device queries of torch and Triton, so run it in a separate process.
"""

import ast
import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch._inductor.config
import torch._inductor.scheduler
import torch.utils._triton
import triton
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention as flex_module
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

_GPU = torch.device("cuda", 0)


@dataclass(frozen=True)
class Kernel:
    tiles: dict[str, int]  # named as in `kernel_options`, without the fwd_ or bwd_ prefix
    shared_bytes: int
    tensor_memory_columns: int  # 0 below capability 10.0


def trace(attend: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> dict[str, GraphModule]:
    """The `fwd` and `bwd` graphs of a function of CPU tensors that calls `flex_attention` once."""
    graphs: list[GraphModule] = []

    def capture(graph: GraphModule, _examples: Any) -> Callable[..., Any]:
        graphs.append(graph)
        results = [node and node.meta.get("val") for node in graph.graph.output_node().args[0]]  # type: ignore[union-attr]

        def zeros(_arguments: Any) -> Any:
            return tree_map_only(
                torch.Tensor, lambda like: torch.zeros(like.shape, dtype=like.dtype), results
            )

        zeros._boxed_call = True  # type: ignore[attr-defined]
        return zeros

    flex_module._validate_device = lambda *_, **__: None  # It refuses a backward pass on the CPU.
    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=capture, bw_compiler=capture)
    torch.compile(attend, backend=backend, dynamic=False, fullgraph=True)(*inputs).sum().backward()
    return dict(zip(("fwd", "bwd"), graphs, strict=True))


def compile_for(
    graph: GraphModule, capability: tuple[int, int], options: dict[str, Any], to_machine_code: bool = False
) -> Kernel:
    """By default it stops once shared memory is allocated, skipping LLVM's optimiser and ptxas, which are slow."""
    target = _patch_device_queries(capability)
    tuner = _flex_template(_inductor_source(graph, options))
    (launch,) = tuner.configs
    meta = tuner.triton_meta
    source = triton.compiler.ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    settings = {"num_stages": launch.num_stages, "num_warps": launch.num_warps}
    found = _triton_metadata(source, target, settings, to_machine_code)
    tiles = {
        name: int(size)
        for name, size in re.findall(r"(BLOCK_[MN][12]?) ?: tl.constexpr = (\d+)", tuner.fn.src)
    }
    return Kernel(tiles | settings, found["shared"], found.get("tmem_size") or 0)


def _patch_device_queries(capability: tuple[int, int]) -> GPUTarget:
    major, minor = capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    gpu = SimpleNamespace(
        name=f"sm_{target.arch}",
        gcnArchName="",
        major=major,
        minor=minor,
        warp_size=32,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=1024,
        regs_per_multiprocessor=2**16,
        multi_processor_count=64,
        total_memory=2**34,
        L2_cache_size=2**22,
    )
    answers = {
        (torch.cuda, "current_device"): 0,
        (torch.cuda, "get_device_capability"): capability,
        (torch.cuda, "get_device_name"): gpu.name,
        (torch.cuda, "get_device_properties"): gpu,
        (CudaInterface, "current_device"): 0,
        (CudaInterface, "get_compute_capability"): target.arch,
        (CudaInterface, "get_device_properties"): gpu,
        (CudaInterface.Worker, "get_device_properties"): gpu,
        (triton_helpers, "set_driver_to_gpu"): None,
        (torch.utils._triton, "has_triton"): True,
        (torch._inductor.scheduler, "has_triton"): True,
    }
    for (owner, name), answer in answers.items():
        setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0)
    )
    DeviceProperties.create.cache_clear()  # type: ignore[attr-defined]
    torch._inductor.config.force_disable_caches = True
    torch._inductor.config.compile_threads = 1
    return target


def _inductor_source(traced: GraphModule, options: dict[str, Any]) -> str:
    def on_gpu(like: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_GPU)

    def with_options(argument: Any) -> Any:
        return (
            {**argument, **options} if isinstance(argument, dict) and "PRESCALE_QK" in argument else argument
        )

    graph = GraphModule(traced, copy.deepcopy(traced.graph))
    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    with fakes:
        for part in (module for module in graph.modules() if isinstance(module, GraphModule)):
            for node in part.graph.nodes:
                node.args = tuple(map(with_options, node.args))
                if "device" in node.kwargs:
                    node.kwargs = {**node.kwargs, "device": _GPU}
                if "val" in node.meta:
                    node.meta["val"] = tree_map_only(torch.Tensor, on_gpu, node.meta["val"])
            part.recompile()
    examples = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(fakes), DebugContext():
        lowering = GraphLowering(graph, examples, ShapeEnv())
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*examples)
            return lowering.codegen()[0].value


def _flex_template(module_source: str) -> Any:
    """Finds the flex kernel in Inductor's output."""
    for node in ast.walk(ast.parse(module_source)):
        # torch 2.16 defines kernels in the module itself, and compiles them at `async_compile.wait`.
        if isinstance(node, ast.FunctionDef) and node.name.startswith("triton_tem"):
            return getattr(PyCodeCache.load(module_source.partition("async_compile.wait")[0]), node.name)
        # Earlier versions pass each as text, to `async_compile.triton(name, source)`.
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "triton":
            name, source = map(ast.literal_eval, node.args[:2])
            if name.startswith("triton_tem"):
                return getattr(PyCodeCache.load(source), name)
    raise LookupError("inductor generated no flex attention kernel")


class _MemoryAllocated(Exception):
    """Aborts a Triton compile as soon as its memory use is known."""

    def __init__(self, module: Any) -> None:
        self.metadata = {
            "shared": module.get_int_attr("ttg.shared"),
            "tmem_size": module.get_int_attr("ttg.tensor_memory_size"),
        }


def _triton_metadata(source: Any, target: GPUTarget, settings: dict[str, int], to_machine_code: bool) -> Any:
    from triton._C.libtriton import llvm

    def stop(module: Any, _context: Any) -> None:
        raise _MemoryAllocated(module)

    translate = llvm.to_module
    llvm.to_module = translate if to_machine_code else stop
    try:
        return triton.compile(source, target=target, options=settings).metadata._asdict()
    except _MemoryAllocated as early:
        return early.metadata
    finally:
        llvm.to_module = translate

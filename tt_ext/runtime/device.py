"""The device that this process runs on: its properties, dtypes, library versions and memory use."""

import gc
import itertools
import platform
import re
import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.runtime.execution_mode import Precision
from tt_ext.runtime.torch_internals import cpu_allocations
from tt_ext.runtime.versions import installed_version

_LIBRARIES = ("tt_ext", "torch", "torchtune", "torchao", "triton", "transformers")

# Dense half-precision TFLOP/s with fp32 accumulation, and memory bandwidth in GB/s, from NVIDIA's data sheets.
# The first key whose words are all in the GPU's name applies.
_PEAKS = {
    "gb200": (2500, 8000),
    "b200": (2250, 8000),
    "h200 nvl": (835, 4800),
    "h200": (989, 4800),
    "gh200": (989, 4000),
    "h100 nvl": (835, 3900),
    "h100 pcie": (756, 2000),
    "h100": (989, 3350),
    "l40s": (362, 864),
    "a100 40gb": (312, 1555),
    "a100": (312, 2039),
    "rtx 5090": (209, 1792),
    "rtx 4090": (165, 1008),
    "a6000": (155, 768),
    "a40": (150, 696),
    "a10": (125, 600),
    "l4": (121, 300),
    "rtx 3090": (71, 936),
    "t4": (65, 320),
}


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, int]
    shared_memory: int  # the maximum for one thread block, in bytes
    memory: int


def gpu_info(device: torch.device) -> GpuInfo | None:
    if device.type != "cuda":
        return None
    found: Any = torch.cuda.get_device_properties(device)
    return GpuInfo(
        found.name, (found.major, found.minor), found.shared_memory_per_block_optin, found.total_memory
    )


def peak_flops(gpu: GpuInfo | None) -> float | None:
    """In half precision, a second. None for the CPU, and for a GPU that is not listed."""
    peaks = _peaks(gpu)
    return 1e12 * peaks[0] if peaks else None


def memory_bandwidth(gpu: GpuInfo | None) -> float | None:
    """In bytes a second. None for the CPU, and for a GPU that is not listed."""
    peaks = _peaks(gpu)
    return 1e9 * peaks[1] if peaks else None


def flops_per_byte(gpu: GpuInfo | None) -> float | None:
    """The matrix peak over the memory bandwidth. None for the CPU, and for a GPU that is not listed."""
    peaks = _peaks(gpu)
    return 1e3 * peaks[0] / peaks[1] if peaks else None


def _peaks(gpu: GpuInfo | None) -> tuple[int, int] | None:
    words = set(re.findall(r"rtx|[a-z0-9]+", gpu.name.lower())) if gpu else set()
    if "laptop" in words:
        return None
    return next((peaks for key, peaks in _PEAKS.items() if words >= set(key.split())), None)


def versions(device: torch.device) -> dict[str, str | None]:
    found: dict[str, str | None] = {"python": platform.python_version(), "platform": platform.platform()}
    found |= {name: installed_version(name) for name in _LIBRARIES}
    gpu = gpu_info(device)
    name = f"{gpu.name} (capability {gpu.capability[0]}.{gpu.capability[1]})" if gpu else None
    return found | {"cuda": torch.version.cuda, "driver": _driver(), "gpu": name}


def _driver() -> str | None:
    file = Path("/proc/driver/nvidia/version")
    found = re.search(r"\d{3}\.[\d.]+", file.read_text()) if file.is_file() else None
    return found[0] if found else None


def peak_memory_gib(device: torch.device) -> float:
    """Peak allocated tensor memory on a GPU, or the peak resident size of the process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def tensor_peak(work: Callable[[], object], device: torch.device) -> int:
    """The peak tensor memory of `work` in bytes, above what was allocated before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(cpu_allocations(work), initial=0))


def choose_dtypes(name: str | None, gpu: GpuInfo | None) -> tuple[torch.dtype, torch.dtype, Precision]:
    """The student's dtype, the teacher's dtype and the compute precision. Trained weights are always fp32."""
    if not name and gpu is not None:
        name = "bf16" if gpu.capability >= (8, 0) else "fp16"
    if name == "bf16" and gpu is not None and gpu.capability < (8, 0):
        raise UserError(
            f"dtype is bf16, which {gpu.name} does not have. "
            "Use dtype=fp16: it keeps fp32 master weights and scales the loss."
        )
    if name == "fp16":
        return torch.float32, torch.float16, "fp16"
    dtype = torch.bfloat16 if name == "bf16" else torch.float32
    return dtype, dtype, "stored"


def is_finite(tensor: Tensor) -> bool:
    # Any NaN or infinity shows in the min or max, which avoids allocating a full-size mask.
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def largest_magnitude(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def free_unused_memory() -> None:
    """After the last reference to a model is dropped. Its hooks form cycles, which only a collection frees."""
    gc.collect()
    torch.cuda.empty_cache()

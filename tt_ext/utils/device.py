"""The device that this process runs on: its properties, dtypes, library versions and memory use."""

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

from tt_ext.compat.pytorch import cpu_allocations
from tt_ext.errors import UserError
from tt_ext.utils.execution_mode import Precision
from tt_ext.utils.versions import installed_version

_LIBRARIES = ("tt_ext", "torch", "torchtune", "torchao", "triton", "transformers")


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

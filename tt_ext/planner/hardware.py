"""The hardware to plan for."""

import math
import re
from dataclasses import dataclass

import psutil
import torch

from tt_ext.attention.tiles import MAX_SHARED_MEMORY
from tt_ext.config.schema import Config
from tt_ext.errors import UserError, suggest
from tt_ext.runtime.device import GpuInfo, gpu_info
from tt_ext.runtime.world import pick_device

GIB = 2**30
# Each GPU's compute capability, and the GiB that torch reports, rounded down.
GPUS = {
    "t4": ((7, 5), 14.5),
    "a100": ((8, 0), 79),
    "a100_40gb": ((8, 0), 39),
    "a10": ((8, 6), 22),
    "a6000": ((8, 6), 47),
    "rtx3090": ((8, 6), 23.5),
    "l4": ((8, 9), 22),
    "l40s": ((8, 9), 44),
    "rtx4090": ((8, 9), 23.5),
    "h100": ((9, 0), 79),
    "h100_pcie": ((9, 0), 79),
    "h100_nvl": ((9, 0), 93),
    "h200": ((9, 0), 139),
    "b200": ((10, 0), 178),
    "rtx5090": ((12, 0), 31),
}
_UNLISTED_CAPABILITY = (8, 9)  # With bf16 and fp8, as recent GPUs have.
_GPUS_PER_NODE = 8
_HEADROOM_FRACTION, _CUDA_CONTEXT_BYTES = 0.1, GIB


@dataclass(frozen=True)
class Hardware:
    gpu: GpuInfo | None  # None is this machine's CPU
    ranks: int
    ranks_per_node: int = _GPUS_PER_NODE

    @property
    def memory(self) -> int:
        """The bytes that one rank has."""
        return self.gpu.memory if self.gpu else psutil.virtual_memory().total // self.ranks

    @property
    def headroom(self) -> int:
        """For fragmentation."""
        return math.ceil(self.memory * _HEADROOM_FRACTION)

    @property
    def budget(self) -> int:
        """The bytes that tensors may take. The rest is headroom for the CUDA context and fragmentation."""
        return self.memory - self.headroom - _CUDA_CONTEXT_BYTES

    def __str__(self) -> str:
        return f"{self.ranks} x {self.gpu.name if self.gpu else 'CPU'}"


def listed_gpu(name: str) -> GpuInfo:
    """`name` is one of `GPUS`, or the memory of any other, such as 96GB or 44.5GiB."""
    # The unit is required, or "4090" would be a GPU with 4,090 GB, on which everything fits.
    if size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(GB|GiB)", name, re.IGNORECASE):
        unit = "GiB" if size[2].lower() == "gib" else "GB"
        memory = int(float(size[1]) * (GIB if unit == "GiB" else 10**9))
        if memory < 2 * _CUDA_CONTEXT_BYTES:
            raise UserError(f"A GPU with {size[1]} {unit} has no room for tensors beside the CUDA context.")
        return GpuInfo(
            f"{size[1]} {unit} GPU", _UNLISTED_CAPABILITY, MAX_SHARED_MEMORY[_UNLISTED_CAPABILITY], memory
        )
    # In GPUS, a name with no suffix is the SXM card, so "h100_sxm5" is "h100".
    key = re.sub(r"(?<=rtx)_|_sxm\d?$", "", re.sub(r"[ -]", "_", name.lower()))
    if key not in GPUS:
        raise UserError(
            f"The planner does not know the GPU '{name}'. {suggest(key, GPUS)} "
            "For any other, give its memory, as in --gpu 96GB."
        )
    capability, gib = GPUS[key]
    return GpuInfo(key, capability, MAX_SHARED_MEMORY[capability], int(gib * GIB))


def hardware_for(config: Config, gpu: str | None = None, ranks: int | None = None) -> Hardware:
    """The first that exists of: the named GPU, this machine's GPU, the config's `sized_for`, and the CPU."""
    ranks = config.sized_for.ranks if ranks is None else ranks
    if ranks < 1:
        raise UserError(f"--ranks is {ranks}, but it must be at least 1.")
    if gpu is None and (config.device == "cpu" or torch.cuda.is_available()):
        return Hardware(gpu_info(pick_device(config.device)), ranks)
    name = gpu or config.sized_for.gpu
    if name is None and config.device is not None:
        raise UserError(
            f"The config runs on {config.device}, and there is no GPU here. Name one, as in --gpu h100."
        )
    return Hardware(listed_gpu(name) if name else None, ranks)

"""Tile sizes for flex attention that fit a GPU's shared memory.

tools/tile_table.py writes tile_table.json by compiling the kernels. For each pass, an entry has torch's default
tiles under "torch". If those do not fit, "reduced" has the largest tiles that do, or null if none do.
"""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from tt_ext.errors import UserError
from tt_ext.runtime.device import gpu_info

Capability = tuple[int, int]
KernelOptions = dict[str, Any]

TABLE_FILE = Path(__file__).with_name("tile_table.json")
HEAD_DIMS = (64, 80, 96, 128, 192, 256)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# The maximum shared memory of one thread block in bytes, by compute capability.
MAX_SHARED_MEMORY = {
    (7, 5): 65_536,
    (8, 0): 166_912,
    (8, 6): 101_376,
    (8, 9): 101_376,
    (9, 0): 232_448,
    (10, 0): 232_448,
    (12, 0): 101_376,
}
TILE_NAMES = {"fwd": ("BLOCK_M", "BLOCK_N"), "bwd": ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2")}


def kernel_options(
    capability: Capability, head_dim: int, dtype: torch.dtype, shared_memory: int | None = None
) -> KernelOptions:
    """The `kernel_options` to pass to `flex_attention`; empty if torch's defaults fit. No GPU is needed.

    Args:
        capability: the GPU's compute capability, such as (8, 6).
        head_dim: if it is not in the table, the tiles of the next larger one are used.
        dtype: the dtype of q, k and v.
        shared_memory: the limit of one thread block in bytes, for a GPU that is not in the table. By default
            it is read from the GPU if that is present, and is otherwise the smallest limit in the table.
    """
    capability, name = (capability[0], capability[1]), dtype_name(dtype)
    if name == "bf16" and capability < (8, 0):
        raise UserError(f"A GPU of capability {capability[0]}.{capability[1]} has no bf16. Use fp16.")
    limit = shared_memory or MAX_SHARED_MEMORY.get(capability) or _reported_limit(capability)
    fitting = [listed for listed, size in MAX_SHARED_MEMORY.items() if size <= limit]
    listed_dim = next((dim for dim in HEAD_DIMS if dim >= head_dim), None)
    if not fitting or listed_dim is None:
        return uniform_tiles(16, stages=1)
    # Use the entry of the GPU with the most shared memory within the limit. Break ties by nearest capability.
    nearest = max(
        fitting,
        key=lambda listed: (MAX_SHARED_MEMORY[listed], -abs(_sm_version(listed) - _sm_version(capability))),
    )
    if nearest < (8, 0) and name == "bf16":
        name = "fp16"  # That GPU has no bf16 entries, and fp16 values are the same size.
    entry = load_table()["entries"][entry_key(nearest, listed_dim, name)]
    # torch's defaults depend on capability and head dim, so they are known to fit only if the table has both.
    is_listed = (nearest, listed_dim) == (capability, head_dim)
    options: KernelOptions = {}
    for direction in TILE_NAMES:
        if "reduced" in entry[direction]:
            # If no tiles fit, return the smallest. The probe then fails, and the next back end is tried.
            reduced = entry[direction]["reduced"]
            options |= prefixed(direction, reduced["tiles"] if reduced else _uniform(direction, 16, 1))
        elif not is_listed:
            options |= prefixed(direction, entry[direction]["torch"]["tiles"])
    return options


def uniform_tiles(size: int, stages: int) -> KernelOptions:
    return prefixed("fwd", _uniform("fwd", size, stages)) | prefixed("bwd", _uniform("bwd", size, stages))


def _uniform(direction: str, size: int, stages: int) -> KernelOptions:
    return dict.fromkeys(TILE_NAMES[direction], size) | {"num_stages": stages, "num_warps": 4}


def prefixed(direction: str, tiles: KernelOptions) -> KernelOptions:
    return {f"{direction}_{name}": value for name, value in tiles.items()}


def entry_key(capability: Capability, head_dim: int, dtype: str) -> str:
    return f"{capability[0]}.{capability[1]} {head_dim} {dtype}"


def dtype_name(dtype: torch.dtype) -> str:
    for name, known in DTYPES.items():
        if known == dtype:
            return name
    raise UserError(f"Flex attention takes torch.bfloat16, float16 or float32, not {dtype}.")


@functools.cache
def load_table() -> dict[str, Any]:
    return json.loads(TABLE_FILE.read_text())


def _sm_version(capability: Capability) -> int:
    return 10 * capability[0] + capability[1]


def _reported_limit(capability: Capability) -> int:
    gpu = gpu_info(torch.device("cuda")) if torch.cuda.is_available() else None
    return gpu.shared_memory if gpu and gpu.capability == capability else min(MAX_SHARED_MEMORY.values())

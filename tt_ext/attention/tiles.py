"""Tiles for flex attention that fit a GPU's shared memory. The table comes from real compiles."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from tt_ext.errors import UserError
from tt_ext.utils.device import gpu_info

Capability = tuple[int, int]
Options = dict[str, Any]

TABLE_FILE = Path(__file__).with_name("tile_table.json")
HEAD_DIMS = (64, 80, 96, 128, 192, 256)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# The most shared memory that one block may ask for, in bytes.
LISTED = {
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
) -> Options:
    """The dict to pass to `flex_attention`. It is empty where torch's own tiles fit. No GPU is needed.

    Args:
        capability: such as (8, 6).
        head_dim: one that is not in the table takes the tiles of the next that is.
        dtype: of q, k and v.
        shared_memory: bytes for one block, which place a device that is not in the table. Unless given,
            a present device is asked, and an absent one gets the tiles of the smallest.
    """
    capability, name = (capability[0], capability[1]), dtype_name(dtype)
    if name == "bf16" and capability < (8, 0):
        raise UserError(f"A GPU of capability {capability[0]}.{capability[1]} has no bf16. Use fp16.")
    limit = shared_memory or LISTED.get(capability) or _reported_limit(capability)
    fitting = [listed for listed, size in LISTED.items() if size <= limit]
    listed_dim = next((dim for dim in HEAD_DIMS if dim >= head_dim), None)
    if not fitting or listed_dim is None:
        return uniform_tiles(16, stages=1)
    like = max(fitting, key=lambda listed: (LISTED[listed], -abs(_number(listed) - _number(capability))))
    entry = load_table()["entries"][
        entry_key(like, listed_dim, "fp16" if like < (8, 0) and name == "bf16" else name)
    ]
    # torch picks by capability and head dim, so its choice is known to fit only where both are listed.
    is_listed = (like, listed_dim) == (capability, head_dim)
    options: Options = {}
    for direction in TILE_NAMES:
        if "ours" in entry[direction]:
            # Where no tiles fit, the smallest: the probe then fails, and another back end takes over.
            ours = entry[direction]["ours"]
            options |= prefixed(direction, ours["tiles"] if ours else _uniform(direction, 16, 1))
        elif not is_listed:
            options |= prefixed(direction, entry[direction]["torch"]["tiles"])
    return options


def uniform_tiles(size: int, stages: int) -> Options:
    return prefixed("fwd", _uniform("fwd", size, stages)) | prefixed("bwd", _uniform("bwd", size, stages))


def _uniform(direction: str, size: int, stages: int) -> Options:
    return dict.fromkeys(TILE_NAMES[direction], size) | {"num_stages": stages, "num_warps": 4}


def prefixed(direction: str, tiles: Options) -> Options:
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


def _number(capability: Capability) -> int:
    return 10 * capability[0] + capability[1]


def _reported_limit(capability: Capability) -> int:
    gpu = gpu_info(torch.device("cuda")) if torch.cuda.is_available() else None
    return gpu.shared_memory if gpu and gpu.capability == capability else min(LISTED.values())

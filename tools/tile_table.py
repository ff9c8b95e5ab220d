"""Writes or checks the tile table by compiling flex attention for each GPU: python -m tools.tile_table"""

import argparse
import functools
import itertools
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tools import offline_flex
from tools.offline_flex import Kernel
from tt_ext.attention import tiles
from tt_ext.attention.tiles import DTYPES, HEAD_DIMS, MAX_SHARED_MEMORY, TILE_NAMES, Capability, KernelOptions

_LENGTH = 1024
_TENSOR_MEMORY_COLUMNS = 512


@functools.lru_cache(maxsize=1)
def packed_attention(head_dim: int, dtype: str) -> dict[str, Any]:
    """Traces flex attention with torchtune's document-id mask. tt_ext's mask loads less, so the same tiles fit."""
    ids = torch.arange(_LENGTH)[None] // 200
    mask = create_block_mask(
        lambda b, _h, q, k: (ids[b, q] == ids[b, k]) & (k <= q), 1, None, _LENGTH, _LENGTH, "cpu"
    )
    inputs = [
        torch.zeros(1, heads, _LENGTH, head_dim, dtype=DTYPES[dtype], requires_grad=True)
        for heads in (8, 2, 2)
    ]
    return offline_flex.trace(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True), inputs
    )


def fits(kernel: Kernel, capability: Capability) -> bool:
    # Inductor's launcher, unlike Triton's own, refuses a kernel that takes exactly the limit.
    return (
        kernel.shared_bytes < MAX_SHARED_MEMORY[capability]
        and kernel.tensor_memory_columns <= _TENSOR_MEMORY_COLUMNS
    )


def search(capability: Capability, head_dim: int, dtype: str, direction: str) -> dict[str, Any]:
    """One pass's entry: torch's default tiles and, if they overflow, the largest smaller ones that fit."""

    def compiled(options: KernelOptions) -> Kernel:
        return offline_flex.compile_for(graph, capability, tiles.prefixed(direction, options))

    graph = packed_attention(head_dim, dtype)[direction]
    default = compiled({})
    found = {"torch": _record(default)}
    if fits(default, capability):
        return found
    for sizes in _smaller_tiles(default.tiles, direction):
        warps = {"num_warps": default.tiles["num_warps"] if max(sizes.values()) >= 128 else 4}
        best = None
        # Each pipeline stage takes more shared memory.
        for stages in range(1, default.tiles["num_stages"] + 1):
            if not fits(kernel := compiled(sizes | {"num_stages": stages} | warps), capability):
                break
            best = kernel
        if best is not None:
            return found | {"reduced": _record(best)}
    return found | {"reduced": None}


def _smaller_tiles(default: KernelOptions, direction: str) -> Iterator[KernelOptions]:
    names = TILE_NAMES[direction]
    pairs = itertools.product(
        *([size for size in (128, 64, 32, 16) if size <= default[name]] for name in names[:2])
    )
    for m, n in sorted(pairs, key=lambda pair: (-math.prod(pair), max(pair))):
        # The backward kernel needs BLOCK_M1 to divide BLOCK_N1. BLOCK_M2 and BLOCK_N2 are the same pair, swapped.
        if direction == "fwd" or m <= n:
            yield dict(zip(names, (m, n, n, m), strict=False))


def _record(kernel: Kernel) -> dict[str, Any]:
    return {"tiles": kernel.tiles, "bytes": kernel.shared_bytes}


def entries(keys: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for head_dim, dtype, capability in itertools.product(HEAD_DIMS, DTYPES, MAX_SHARED_MEMORY):
        key = tiles.entry_key(capability, head_dim, dtype)
        if (dtype != "bf16" or capability >= (8, 0)) and (not keys or key in keys):
            yield key, {direction: search(capability, head_dim, dtype, direction) for direction in TILE_NAMES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("write", "check"))
    parser.add_argument("keys", nargs="*", metavar="KEY", help="such as '8.6 256 bf16'; all unless given")
    arguments = parser.parse_args()
    stored = tiles.load_table()["entries"] if tiles.TABLE_FILE.exists() else {}
    found = {}
    for key, entry in entries(arguments.keys):
        found[key] = entry
        print(
            key,
            "as in the table" if stored.get(key) == entry else f"differs: {json.dumps(entry)}",
            flush=True,
        )
    if unknown := set(arguments.keys) - found.keys():
        sys.exit(f"No such entry: {', '.join(unknown)}")
    if arguments.action == "write":
        lines = ",\n".join(
            f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in (stored | found).items()
        )
        versions = json.dumps({"torch": torch.__version__.partition("+")[0], "triton": triton.__version__})
        tiles.TABLE_FILE.write_text(f'{{"versions": {versions}, "entries": {{\n{lines}\n}}}}\n')
    elif any(stored.get(key) != entry for key, entry in found.items()):
        sys.exit("The table does not match these versions of torch and Triton. Run `make tile-table`.")


if __name__ == "__main__":
    main()

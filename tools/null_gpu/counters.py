"""What the null GPU and torch have counted so far in this process."""

import ctypes

import torch
from torch._dynamo.utils import counters as dynamo_counters
from torch._dynamo.utils import guard_failures

# The fields of `null_gpu_counters` in driver.c.
_FIELDS = (
    "launches",
    "matmuls",
    "matmul_flops",
    "host_syncs",
    "graph_replays",
    "graph_nodes",
    "refused_calls",
    "devices_with_memory",
)


def totals() -> dict[str, int]:
    values = (ctypes.c_uint64 * len(_FIELDS)).in_dll(ctypes.CDLL("libcuda.so.1"), "null_gpu_counters")
    return dict(zip(_FIELDS, values, strict=True)) | {
        "compiles": dynamo_counters["stats"]["unique_graphs"],
        "graph_breaks": sum(dynamo_counters["graph_break"].values()),
        "allocated": torch.cuda.memory_allocated(),
        "peak": torch.cuda.max_memory_allocated(),
        "peak_reserved": torch.cuda.max_memory_reserved(),
    }


def graph_break_reasons() -> list[str]:
    return list(dynamo_counters["graph_break"])


def recompile_reasons() -> list[str]:
    """Why a compiled graph could not be used again. Most are expected: another model, or a pass with no gradient."""
    return list(dict.fromkeys(str(reason) for reasons in guard_failures.values() for reason in reasons))

"""Memory as torch's own allocators count it."""

import itertools
from collections.abc import Callable

import torch

from tt_ext.compat.pytorch import cpu_allocations


def tensor_peak(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` holds at once, beyond what was held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(cpu_allocations(work), initial=0))

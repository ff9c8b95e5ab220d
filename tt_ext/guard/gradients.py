"""The global gradient norm, from each rank's shards."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tt_ext.runtime import sharding
from tt_ext.runtime.torch_internals import norms


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [shard for p in parameters if p.grad is not None and (shard := sharding.local(p.grad)).numel()]


def squared_norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    """float64 [1], to be summed over the ranks. No host sync."""
    if not gradients:
        return torch.zeros(1, dtype=torch.float64, device=device)
    if gradients[0].is_cuda:
        parts = torch.stack(norms(gradients, torch.float32))
    else:
        # Along the last dimension first: the CPU sums fp32 squares in sequence, which is inexact for a large tensor.
        parts = torch.cat(
            [torch.linalg.vector_norm(g, dim=-1, dtype=torch.float32).flatten() for g in gradients]
        )
    total = parts.double().square().sum()
    # Cast through fp32 on purpose: a sum that overflows there would overflow Adam's second moment too.
    return total.float().double().to(device)[None]

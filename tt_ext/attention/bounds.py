"""Where the documents of a packed sequence start and end, as the tensors that the attention kernels take."""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK_SIZE = 128  # of flex attention's block mask


class BlockTables(NamedTuple):
    """The tensors of a flex `BlockMask`."""

    first_key: Tensor  # [s, rounded up to whole blocks]: the first key that each query sees
    by_name: dict[str, Tensor]  # the counts and indices of blocks, under the names of BlockMask's arguments


class DocumentBounds:
    """Built once for a micro-batch, and shared by all layers of the teacher and the student.

    A compiled layer reads only the tensors and `max_seqlen`, so other lengths do not compile it again.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.total, self.max_seqlen = sum(lengths), max(lengths, default=0)
        # SDPA loops over the documents on the host. Reading this copy does not wait for the device.
        self.host_cu_seqlens = torch.tensor(
            [0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu"
        )
        self.cu_seqlens = self.host_cu_seqlens
        self._block_tables: dict[int | None, BlockTables] = {}

    def pin_memory(self) -> "DocumentBounds":
        return self._with(self.host_cu_seqlens.pin_memory())

    def to(self, device: torch.device) -> "DocumentBounds":
        if self.cu_seqlens.device == device:
            return self
        return self._with(self.cu_seqlens.to(device, non_blocking=True))

    def block_tables(self, window: int | None) -> BlockTables:
        """Computed on the device, with no host sync. `create_block_mask` would test every pair of tokens."""
        if window not in self._block_tables:
            self._block_tables[window] = _block_tables(self.cu_seqlens, self.total, window)
        return self._block_tables[window]

    def _with(self, cu_seqlens: Tensor) -> "DocumentBounds":
        moved = copy.copy(self)
        moved.cu_seqlens, moved._block_tables = cu_seqlens, {}
        return moved


def _block_tables(cu_seqlens: Tensor, total: int, window: int | None) -> BlockTables:
    # The positions that fill the last block count as one more document.
    positions = torch.arange(total + -total % BLOCK_SIZE, dtype=torch.int32, device=cu_seqlens.device)
    first_key = cu_seqlens[torch.searchsorted(cu_seqlens, positions, right=True) - 1]
    if window is not None:
        first_key = torch.maximum(first_key, positions - window + 1)
    # Classify each pair of a query block and a key block. The kernel skips masking where all keys are visible.
    queries, keys = positions[::BLOCK_SIZE, None], positions[None, ::BLOCK_SIZE]
    any_visible = (keys <= queries) & (keys + BLOCK_SIZE > first_key[::BLOCK_SIZE, None])
    all_visible = (keys < queries) & (keys >= first_key[BLOCK_SIZE - 1 :: BLOCK_SIZE, None])
    partly_visible = any_visible & ~all_visible
    # The backward pass needs the same lists by key block.
    matrices = {"kv": partly_visible, "full_kv": all_visible, "q": partly_visible.T, "full_q": all_visible.T}
    by_name = {}
    for name, matrix in matrices.items():
        blocks = matrix.to(torch.int32, memory_format=torch.contiguous_format)[None, None]
        by_name[f"{name}_num_blocks"] = blocks.sum(-1, dtype=torch.int32)
        by_name[f"{name}_indices"] = blocks.argsort(dim=-1, descending=True, stable=True).int()
    return BlockTables(first_key, by_name)

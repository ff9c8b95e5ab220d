"""Causal attention within each document of a packed sequence, without a dense mask."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tt_ext.attention.sdpa import PLAIN, ScoreOptions, causal_attention, packed_sdpa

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


class PackedAttention:
    """The document lengths of one packed sequence, and the attention over them. Layers get it as their `mask`.

    This class runs causal SDPA on each document. Other back ends subclass it, so models need no code for them.
    `attend` is traced into a compiled layer's graph. There it must read `bounds`, and never `lengths`.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self.bounds = DocumentBounds(lengths)

    def prepare(self, device: torch.device, window: int | None) -> None:
        """Builds what `attend` needs for this window. A model calls it outside its compiled layers."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        """q: [b, heads, s, d]; k and v: [b, heads or kv_heads, s, d]; returns q's shape."""
        if torch.compiler.is_compiling():
            return packed_sdpa(q, k, v, self.bounds.host_cu_seqlens, dropout, window, scores)
        # The backward of `split` is one `cat`. That of each slice would allocate a full-length tensor of zeros.
        documents = zip(*(x.split(self.lengths, dim=2) for x in (q, k, v)), strict=True)
        outputs = [
            causal_attention(q, k, v, dropout, window, scores).transpose(1, 2) for q, k, v in documents
        ]
        return torch.cat(outputs, dim=1).transpose(1, 2)

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        """As `attend`, but without a kernel that was chosen for one head_dim."""
        return self.attend(q, k, v, dropout, window, scores)


class KernelAttention(PackedAttention):
    """A back end whose kernel was probed for one dtype and head_dim. It casts its inputs to that dtype."""

    def __init__(self, lengths: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(lengths)
        self.dtype = dtype

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        return PackedAttention.attend(self, q, k, v, dropout, window, scores)


class SharedPrefix(PackedAttention):
    """Attention for a sequence that stores a prefix only once, however many of its documents start with it.

    The rest of the model runs on the deduplicated tokens. Here `expand_index` restores each document in full,
    and `unique_index` picks the deduplicated tokens out of the result.
    """

    def __init__(self, by_document: PackedAttention, expand_index: Tensor, unique_index: Tensor) -> None:
        super().__init__(by_document.lengths)
        self.by_document, self.expand_index, self.unique_index = by_document, expand_index, unique_index

    def prepare(self, device: torch.device, window: int | None) -> None:
        self.by_document.prepare(device, window)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        q, k, v = (_select_tokens(x, self.expand_index) for x in (q, k, v))
        return _select_tokens(self.by_document.attend(q, k, v, dropout, window, scores), self.unique_index)

    def attend_any_shape(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
    ) -> Tensor:
        q, k, v = (_select_tokens(x, self.expand_index) for x in (q, k, v))
        out = self.by_document.attend_any_shape(q, k, v, dropout, window, scores)
        return _select_tokens(out, self.unique_index)


def _select_tokens(x: Tensor, index: Tensor) -> Tensor:
    return x.transpose(1, 2).index_select(1, index).transpose(1, 2)


AttentionFactory = Callable[[Sequence[int]], PackedAttention]
"""Builds a packed sequence's `PackedAttention` from its document lengths."""

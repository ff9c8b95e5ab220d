"""A micro-batch as tensors: its documents concatenated into one sequence, with no padding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import DocumentBounds, PackedAttention, SharedPrefix
from tt_ext.data.samples import Document, document
from tt_ext.runtime.device import GpuInfo, flops_per_byte, gpu_info

# A rank with no data still joins every collective of the forward and backward pass.
_FILLER = document([0, 0], [False, False])
_MIN_SHARED_FRACTION = 0.05  # of the tokens: the least that sharing prefixes must save, on any device
TYPICAL_FLOPS_PER_BYTE = 240  # for a GPU that is not listed
_TYPICAL_HIDDEN_SIZE = 2048
_TENSORS = ("tokens", "positions", "loss_indices", "targets", "expand_index", "unique_index")


@dataclass(frozen=True)
class Batch:
    """One micro-batch, in which a prefix that documents share, such as a system prompt, is stored once.

    Such a prefix has the same hidden states in every document. Below, `s` is the number of tokens after
    this deduplication, and `n` the number of supervised tokens.
    """

    documents: Sequence[Document]
    lengths: list[int]
    tokens: Tensor  # [1, s]
    positions: Tensor  # [1, s], from 0 in each document
    loss_indices: Tensor  # [n]: the positions in `tokens` whose next token is supervised
    targets: Tensor  # [n]: those next tokens
    expand_index: Tensor  # [sum of lengths]: where in `tokens` each token of each document is
    unique_index: Tensor  # [s]: where each of `tokens` is in the concatenated documents
    bounds: DocumentBounds
    # For the guard's hooks. While a model runs documents unpacked: the one in each row, or None for an empty pass.
    running_rows: list[int | None] = field(default_factory=list, kw_only=True)

    @classmethod
    def of(cls, documents: Sequence[Document], device: torch.device) -> "Batch":
        return cls.on_host(documents, device).to(device)

    @classmethod
    def on_host(
        cls, documents: Sequence[Document], device: torch.device, hidden_size: int = _TYPICAL_HIDDEN_SIZE
    ) -> "Batch":
        """The batch in host memory, which is pinned if `device` is a GPU. Any thread may call it.

        `hidden_size` is that of the widest model that will run it. It decides whether sharing prefixes pays.
        """
        # Each teacher's supervised tokens are then consecutive.
        documents = sorted(documents, key=lambda doc: doc.teacher_id)
        filled = documents or [_FILLER]
        lengths = [len(doc.tokens) for doc in filled]
        tokens = np.concatenate([doc.tokens for doc in filled])
        positions = np.concatenate([np.arange(length) for length in lengths])
        # A document's first token is never supervised, so this shift crosses no boundary.
        loss_indices = np.flatnonzero(np.concatenate([doc.supervised for doc in filled])) - 1
        unique_index, expand_index = np.unique(_first_copies(filled), return_inverse=True)
        if len(unique_index) > (1 - min_shared_fraction(device, hidden_size)) * len(tokens):
            unique_index = expand_index = np.arange(len(tokens))
        arrays = (
            tokens[None, unique_index],
            positions[None, unique_index],
            expand_index[loss_indices],
            tokens[loss_indices + 1],
            expand_index,
            unique_index,
        )
        parts: list[Any] = [*(torch.from_numpy(a).long() for a in arrays), DocumentBounds(lengths)]
        if device.type == "cuda":
            with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
                parts = [part.pin_memory() for part in parts]
        return cls(documents, lengths, *parts)

    def to(self, device: torch.device) -> "Batch":
        """Starts the copies, and does not wait for them."""
        moved = {name: getattr(self, name).to(device, non_blocking=True) for name in _TENSORS}
        return replace(self, **moved, bounds=self.bounds.to(device), running_rows=[])

    def layout(self, by_document: PackedAttention) -> PackedAttention:
        """Gives a back end that was built for `lengths` this batch's bounds and shared prefixes."""
        by_document.bounds = self.bounds
        is_shared = len(self.unique_index) < len(self.expand_index)
        return SharedPrefix(by_document, self.expand_index, self.unique_index) if is_shared else by_document


def min_shared_fraction(device: torch.device, hidden_size: int) -> float:
    """The share of the tokens that sharing prefixes must save, to pay twice over for the gathers that it adds."""
    return _min_shared_fraction(gpu_info(device), hidden_size)


def computed_tokens(documents: Sequence[Document], gpu: GpuInfo | None, hidden_size: int) -> int:
    """For the planner: how many `tokens` a batch of these documents has on that GPU, or on the CPU."""
    first_copies = _first_copies(documents)
    unique = int(np.count_nonzero(first_copies == np.arange(len(first_copies))))
    least = _min_shared_fraction(gpu, hidden_size)
    return len(first_copies) if unique > (1 - least) * len(first_copies) else unique


def _min_shared_fraction(gpu: GpuInfo | None, hidden_size: int) -> float:
    if gpu is None:
        return _MIN_SHARED_FRACTION
    # For each token and layer: q, k, v and the output are read and written once more, in half precision.
    gathered_bytes, layer_flops = 10 * hidden_size, 24 * hidden_size**2
    gather_flops = gathered_bytes * (flops_per_byte(gpu) or TYPICAL_FLOPS_PER_BYTE)
    return max(_MIN_SHARED_FRACTION, 2 * gather_flops / layer_flops)


def _first_copies(documents: Sequence[Document]) -> np.ndarray:
    """Maps each token to its first copy among the documents that share the prefix up to it."""
    ends = np.cumsum([len(doc.tokens) for doc in documents])
    first_copies = np.arange(ends[-1])
    by_document = np.split(first_copies, ends[:-1])  # Views, so writing to them updates the result.
    # In sorted order, a document's longest common prefix with any earlier one is that with its predecessor.
    order = sorted(range(len(documents)), key=lambda number: documents[number].tokens.tobytes())
    for earlier, later in itertools.pairwise(order):
        one, other = documents[earlier].tokens, documents[later].tokens
        common = int(np.logical_and.accumulate(one[: len(other)] == other[: len(one)]).sum())
        by_document[later][:common] = by_document[earlier][:common]
    return first_copies


def supervised_count(documents: Sequence[Document]) -> int:
    return sum(int(doc.supervised.sum()) for doc in documents)


def in_batches(documents: Iterable[Document], most_tokens: int) -> Iterator[list[Document]]:
    """Groups whole documents, in order, into batches of up to `most_tokens`. A longer one is its own batch."""
    batch: list[Document] = []
    tokens = 0
    for doc in documents:
        if batch and tokens + len(doc.tokens) > most_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(doc)
        tokens += len(doc.tokens)
    yield batch


def in_parts(documents: list[Document], tokens: int) -> list[list[Document]]:
    """Divides whole documents, in order, into parts of similar length, each of about `tokens` at most."""
    lengths = np.array([len(doc.tokens) for doc in documents], dtype=np.int64)
    count = math.ceil(lengths.sum() / tokens)
    if count <= 1:
        return [documents]
    # A document goes to the part that holds its midpoint.
    part_of = (lengths.cumsum() - lengths / 2) * count // lengths.sum()
    return [[documents[number] for number in np.flatnonzero(part_of == part)] for part in np.unique(part_of)]

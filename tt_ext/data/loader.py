"""Chooses the packs of each step and rank. The order is the same for any number of ranks."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tt_ext.data.corpus import PackedDataset, permutation
from tt_ext.data.samples import Document

Microbatches = list[list[Document]]
"""One rank's part of a step: the documents of each micro-batch."""


@dataclass(frozen=True)
class Cursor:
    """The data loader's whole state, which checkpoints store."""

    epoch: int = 0
    consumed: int = 0  # packs, or unpacked documents, in this epoch
    steps: int = 0  # taken in this epoch
    # How many this epoch had when they were counted. Checkpoints of the first two releases do not say.
    packs: int | None = field(default=None, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "items": self.consumed, "steps": self.steps, "packs": self.packs}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Cursor":
        return cls(record["epoch"], record["items"], record["steps"], record.get("packs"))


@dataclass(frozen=True)
class DistributedBatchSampler:
    batch_size: int
    rank: int
    ranks: int

    def microbatches(self, dataset: PackedDataset, numbers: Sequence[int]) -> Iterator[list[Document]]:
        """Yields this rank's micro-batches. All ranks get the same number, so the last may be empty."""
        global_batch_size = self.batch_size * self.ranks
        for start in range(0, len(numbers), global_batch_size):
            local_numbers = numbers[start : start + global_batch_size][self.rank :: self.ranks]
            yield [doc for number in local_numbers for doc in dataset[number]]

    def all_microbatches(self, dataset: PackedDataset) -> Iterator[list[Document]]:
        return self.microbatches(dataset, range(len(dataset)))


class DataLoader:
    def __init__(
        self,
        dataset: PackedDataset,
        batch_sampler: DistributedBatchSampler,
        accumulation: int,
        seed: int | None,
        steps_per_epoch: int | None,
    ) -> None:
        """Reshuffles each epoch with `seed`. None keeps the order of the data."""
        self.dataset, self.batch_sampler, self.seed = dataset, batch_sampler, seed
        self.per_step = batch_sampler.batch_size * batch_sampler.ranks * accumulation
        self.step_limit = steps_per_epoch or math.inf
        self._order = functools.lru_cache(maxsize=1)(self._epoch_order)

    def take(self, cursor: Cursor) -> tuple[Microbatches, Cursor]:
        """This rank's micro-batches for the step at `cursor`, and the cursor after it."""
        numbers, after = self._numbers_at(cursor)
        return list(self.batch_sampler.microbatches(self.dataset.for_epoch(after.epoch), numbers)), after

    def has_answers(self, cursor: Cursor) -> bool:
        """Whether the step at `cursor` holds more than prompts, on any rank."""
        numbers, after = self._numbers_at(cursor)
        return bool(self.dataset.for_epoch(after.epoch).has_answers[numbers].any())

    def _numbers_at(self, cursor: Cursor) -> tuple[list[int], Cursor]:
        if self._steps_left_in_epoch(cursor) == 0:
            cursor = Cursor(cursor.epoch + 1)
        order, start = self._order(cursor.epoch), self._consumed(cursor)
        numbers = order[start : start + self.per_step].tolist()
        return numbers, Cursor(cursor.epoch, start + len(numbers), cursor.steps + 1, len(order))

    def steps_left(self, cursor: Cursor, epochs: int, at_most: int | None = None) -> int:
        """Counting stops at `at_most`, since each epoch of a weighted mix must be packed to be counted."""
        steps, limit = 0, math.inf if at_most is None else at_most
        while cursor.epoch < epochs and steps < limit:
            steps += self._steps_left_in_epoch(cursor)
            cursor = Cursor(cursor.epoch + 1)
        return int(min(steps, limit))

    def _steps_left_in_epoch(self, cursor: Cursor) -> int:
        by_data = math.ceil(
            (len(self.dataset.for_epoch(cursor.epoch)) - self._consumed(cursor)) / self.per_step
        )
        return int(max(0, min(by_data, self.step_limit - cursor.steps)))

    def _consumed(self, cursor: Cursor) -> int:
        """If changed rules give the epoch another number of packs, the same share of it counts as done."""
        count = len(self.dataset.for_epoch(cursor.epoch))
        return cursor.consumed * count // (cursor.packs or count)

    def _epoch_order(self, epoch: int) -> np.ndarray:
        count = len(self.dataset.for_epoch(epoch))
        return np.arange(count) if self.seed is None else permutation(count, self.seed, epoch)

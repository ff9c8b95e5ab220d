"""The tokenised data set: its documents (`Corpus`), and those documents in packs (`PackedDataset`)."""

from collections.abc import Sequence

import numpy as np
import xxhash

from tt_ext.data.packing import pack
from tt_ext.data.samples import Document
from tt_ext.data.store import Counts, TokenStore
from tt_ext.errors import UserError


class Corpus:
    """The documents of several token stores, concatenated. `numbers` selects a subset."""

    def __init__(self, stores: Sequence[TokenStore], numbers: np.ndarray | None = None) -> None:
        self.stores = stores
        self._ends = np.cumsum([len(store) for store in stores])
        self.numbers = np.arange(self._ends[-1]) if numbers is None else numbers
        self.lengths = np.concatenate([store.lengths for store in stores])[self.numbers]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Document:
        number = self.numbers[index]
        store_index = int(np.searchsorted(self._ends, number, side="right"))
        return self.stores[store_index][number - self._ends[store_index] + len(self.stores[store_index])]

    @property
    def counts(self) -> Counts:
        """The counts of the whole stores, even if this corpus is a subset."""
        return sum((store.counts for store in self.stores), Counts())

    def row_starts(self) -> np.ndarray:
        """A mask that is True for the first document of each row."""
        return np.concatenate([store.row_starts() for store in self.stores])[self.numbers]

    def row_hashes(self) -> np.ndarray:
        """One for each row. Rows with the same tokens have the same hash."""
        return np.concatenate([store.row_hashes for store in self.stores])[self.numbers][self.row_starts()]

    def hold_out(self, fraction: float) -> tuple["Corpus", "Corpus"]:
        """Splits the rows into training and validation. The split ignores the run's seed, so runs are comparable."""
        rows = self.row_starts().cumsum() - 1
        total = int(rows[-1]) + 1
        if total < 2:
            raise UserError("The data has one row, so none can be held out. Add rows, or set val_data=null.")
        held = min(total - 1, max(1, round(total * fraction)))
        is_held = np.isin(rows, permutation(total, 0)[:held])
        return Corpus(self.stores, self.numbers[~is_held]), Corpus(self.stores, self.numbers[is_held])


class PackedDataset:
    """Each item is a list of documents: a pack of up to `capacity` tokens, or one document if that is None."""

    def __init__(
        self, corpus: Corpus, capacity: int | None, shuffle: bool, keep_rows_together: bool = True
    ) -> None:
        self.corpus, self.capacity = corpus, capacity
        self._order, self._ends = np.arange(len(corpus)), np.arange(1, len(corpus) + 1)
        if capacity is not None:
            # A split chat's documents share a prefix, which is computed once only within a micro-batch.
            starts = _group_starts(corpus, capacity) if keep_rows_together else self._order
            sizes = np.diff(starts, append=len(corpus))
            group_order = permutation(len(starts), 0) if shuffle else np.arange(len(starts))
            packed, ends = pack(np.add.reduceat(corpus.lengths, starts)[group_order].tolist(), capacity)
            groups = group_order[packed]
            group_ends = sizes[groups].cumsum()
            # Expand the order of the groups into an order of their documents.
            shifts = starts[groups] - (group_ends - sizes[groups])
            self._order = np.arange(len(corpus)) + np.repeat(shifts, sizes[groups])
            self._ends = group_ends[ends - 1]

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> list[Document]:
        start = self._ends[index - 1] if index else 0
        return [self.corpus[number] for number in self._order[start : self._ends[index]]]

    @property
    def digest(self) -> str:
        """Equal for two runs only if each item holds the same tokens and labels."""
        layout = self.corpus.numbers[self._order].tobytes() + self._ends.tobytes()
        return xxhash.xxh3_128_hexdigest("".join(s.digest for s in self.corpus.stores).encode() + layout)


def _group_starts(corpus: Corpus, capacity: int) -> np.ndarray:
    """Groups the consecutive documents of a row that fit in one pack. Returns where each group starts."""
    is_start, used = corpus.row_starts(), 0
    for number in np.flatnonzero(~is_start).tolist():
        used = corpus.lengths[number] + (corpus.lengths[number - 1] if is_start[number - 1] else used)
        is_start[number] = used > capacity
    return np.flatnonzero(is_start)


def permutation(count: int, *seed: int) -> np.ndarray:
    # numpy promises that RandomState, unlike Generator, never changes its stream. A resume relies on that.
    return np.random.RandomState(list(seed)).permutation(count)

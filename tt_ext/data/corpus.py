"""The tokenised data set: its documents (`Corpus`), and those documents in packs (`PackedDataset`).

Sorting by length would pack as tightly, but each pack would hold documents of one length, which biases the
steps. Here a pack starts with the oldest buffered documents, and ends with one or two that fill it exactly.
"""

import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.samples import Document, common_prefix_length
from tt_ext.data.store import Counts, TokenStore

_WINDOW = 8192  # documents in the buffer


def pack(lengths: Sequence[int], capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the document indices in packed order, and the end offset of each pack in that order."""
    buffer = _Buffer(capacity)
    incoming = iter(enumerate(lengths))
    order: list[int] = []
    ends: list[int] = []
    while buffer.refill(incoming):
        room = capacity
        while chosen := buffer.choose(room, first=room == capacity):
            order += [buffer.take(length) for length in chosen]
            room -= sum(chosen)
        ends.append(len(order))
    return np.array(order, dtype=np.int64), np.array(ends, dtype=np.int64)


class _Buffer:
    """The documents not yet packed. Bit sets of their lengths make the search for an exact fit fast."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.by_age: OrderedDict[int, int] = OrderedDict()  # number -> length
        self.by_length: defaultdict[int, deque[int]] = defaultdict(deque)
        self.present = 0  # bit n is set if a document of length n is buffered
        self.mirrored = 0  # the same, as bit capacity - n

    def refill(self, incoming: Iterator[tuple[int, int]]) -> bool:
        while len(self.by_age) < _WINDOW and (entry := next(incoming, None)):
            number, length = entry
            self.by_age[number] = length
            if not self.by_length[length]:
                self._toggle(length)
            self.by_length[length].append(number)
        return bool(self.by_age)

    def take(self, length: int) -> int:
        number = self.by_length[length].popleft()
        del self.by_age[number]
        if not self.by_length[length]:
            self._toggle(length)
        return number

    def choose(self, room: int, first: bool) -> tuple[int, ...]:
        """The lengths of the documents to add next. Empty when nothing fits."""
        longest = (self.present & ((2 << room) - 1)).bit_length() - 1
        if longest < 0:
            return ()
        oldest = next(iter(self.by_age.values()))
        if first:
            return (oldest,)
        if longest == room:
            return (room,)
        # Look for two lengths that sum to `room`: bit n of the shifted mirror means that room - n is present.
        longer = (self.present & (self.mirrored >> (self.capacity - room))).bit_length() - 1
        if longer > 0 and (2 * longer != room or len(self.by_length[longer]) > 1):
            return longer, room - longer
        # Take the oldest only if it leaves room for the longest; otherwise close the gap as far as possible.
        return (oldest,) if room - oldest >= longest else (longest,)

    def _toggle(self, length: int) -> None:
        self.present ^= 1 << length
        self.mirrored ^= 1 << (self.capacity - length)


# A shared prefix goes through the layers once, but attention still holds each document's queries, keys and values.
# So a pack's views, each counted whole, may have at most this many times the pack's capacity.
_MAX_TEACHER_EXPANSION = 8


class Corpus:
    """The documents of several token stores, concatenated. `numbers` selects some, and may repeat them."""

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

    def column(self, name: str) -> np.ndarray:
        """A field of the stores' index, for each document."""
        return np.concatenate([store.index[name] for store in self.stores])[self.numbers]

    @property
    def is_prompt(self) -> np.ndarray:
        return self.column("supervised") == 0

    @property
    def store_numbers(self) -> np.ndarray:
        """For each document, the store that holds it."""
        return np.searchsorted(self._ends, self.numbers, side="right")

    @property
    def has_teacher_views(self) -> bool:
        return any(store.for_teacher is not store for store in self.stores)

    def select(self, which: np.ndarray) -> "Corpus":
        """By a mask, or by indices."""
        return Corpus(self.stores, self.numbers[which])

    def answered(self) -> "Corpus":
        return self.select(~self.is_prompt)

    def prompts(self) -> "Corpus":
        return self.select(self.is_prompt)

    def of_teacher(self, name: str) -> "Corpus":
        return self.select(np.concatenate([store.is_for(name) for store in self.stores])[self.numbers])

    def for_teacher(self) -> "Corpus":
        """The same documents in the same order, each as its `for_teacher`."""
        return Corpus([store.for_teacher for store in self.stores], self.numbers)

    def row_starts(self) -> np.ndarray:
        """A mask that is True for the first document of each row."""
        rows = np.concatenate([store.row_starts() for store in self.stores]).cumsum()[self.numbers]
        # The second test finds a row that is repeated right after itself.
        return (np.diff(rows, prepend=-1) != 0) | (np.diff(self.numbers, prepend=-1) <= 0)

    def row_hashes(self) -> np.ndarray:
        """One for each row. Rows with the same tokens have the same hash."""
        return self.column("row_hash")[self.row_starts()]

    @property
    def source_rows(self) -> np.ndarray:
        """For each document, the position of its row among all rows of the sources, even those that give none."""
        positions, start = [], 0
        for store in self.stores:
            rows, documents = ((table["part"] << 40) + table["row"] for table in (store.rows, store.index))
            positions.append(start + np.searchsorted(rows, documents))
            start += len(rows)
        return np.concatenate(positions)[self.numbers]

    def content_hashes(self) -> np.ndarray:
        """One for each row of the sources, even if this corpus is a subset. No rule or setting changes them."""
        return np.concatenate([store.rows["content_hash"] for store in self.stores])


class PackedDataset:
    """Each item is a list of documents: a pack of up to `capacity` tokens, or one document if that is None."""

    def __init__(
        self,
        corpus: Corpus,
        capacity: int | None,
        shuffle: bool,
        answer_length: int = 0,
    ) -> None:
        """Each prompt is packed with room for an answer of `answer_length` tokens."""
        self.corpus, self.capacity = corpus, capacity
        self._order, self._ends = np.arange(len(corpus)), np.arange(1, len(corpus) + 1)
        if capacity is not None:
            lengths = _packed_lengths(corpus, capacity, answer_length)
            # A split chat's documents share a prefix, which is computed once only within a micro-batch.
            starts = _group_starts(corpus, lengths, capacity)
            sizes = np.diff(starts, append=len(corpus))
            group_order = permutation(len(starts), 0) if shuffle else np.arange(len(starts))
            packed, ends = pack(np.add.reduceat(lengths, starts)[group_order].tolist(), capacity)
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

    def for_epoch(self, epoch: int) -> "PackedDataset":
        """The items of that epoch. Only a weighted mix has others than those of the first."""
        return self

    @functools.cached_property
    def has_answers(self) -> np.ndarray:
        """For each item, whether it holds any document that is not a prompt."""
        return np.logical_or.reduceat(~self.corpus.is_prompt[self._order], np.r_[0, self._ends[:-1]])

    @property
    def digest(self) -> str:
        """Equal for two runs only if each item holds the same tokens and labels, for the same teachers."""
        layout = self.corpus.numbers[self._order].tobytes() + self._ends.tobytes()
        for store in self.corpus.stores:
            if store.teacher_ids != [DEFAULT_TEACHER]:
                layout += repr(store.teacher_ids).encode() + store.index["teacher"].tobytes()
        stores = [*self.corpus.stores, *(s.for_teacher for s in self.corpus.stores if s.for_teacher is not s)]
        return xxhash.xxh3_128_hexdigest("".join(s.digest for s in stores).encode() + layout)


def _packed_lengths(corpus: Corpus, capacity: int, answer_length: int) -> np.ndarray:
    """The room that each document takes in a pack: what the student needs, or the teacher if that is more."""
    answers = corpus.is_prompt * answer_length
    lengths = corpus.lengths + answers
    if corpus.has_teacher_views:
        whole = corpus.for_teacher().lengths + answers
        own = whole - _common_prefix_lengths(corpus, capacity)
        lengths = np.maximum.reduce([lengths, own, whole // _MAX_TEACHER_EXPANSION])
    return np.minimum(lengths, capacity)


def _common_prefix_lengths(corpus: Corpus, capacity: int) -> np.ndarray:
    """For each document, the length of its teacher prompt if that is one of the most common, and otherwise 0.

    A pack may hold all of these prompts, so only as many count as fit in `capacity` together, and at least one.
    """
    lengths = corpus.column("prefix_length")
    _, first, kinds, counts = np.unique(
        corpus.column("prefix_hash"), return_index=True, return_inverse=True, return_counts=True
    )
    saved = (counts - 1) * lengths[first]
    ranked = np.argsort(-saved, kind="stable")
    totals = lengths[first][ranked].cumsum()
    common = ranked[(totals <= max(capacity, totals[0])) & (saved[ranked] > 0)]
    return np.where(np.isin(kinds, common), lengths, 0)


def in_packs(documents: Sequence[Document], capacity: int) -> list[list[Document]]:
    """Groups documents that are in no store, such as samples, in order. It bounds both models as packing does."""
    packs: list[list[Document]] = [[]]
    used = 0
    for doc in documents:
        view, pack = doc.for_teacher.tokens, packs[-1]
        # The first view's prompt is not counted, as the most common teacher prompt is not in packing.
        shared = common_prefix_length(view, pack[0].for_teacher.tokens) if pack else len(view)
        length = max(len(doc.tokens), len(view) - shared, len(view) // _MAX_TEACHER_EXPANSION)
        if pack and used + length > capacity:
            packs.append([])
            used = 0
        packs[-1].append(doc)
        used += length
    return packs


def _group_starts(corpus: Corpus, lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Groups the consecutive documents of a row that fit in one pack. Returns where each group starts."""
    is_start, used = corpus.row_starts(), 0
    for number in np.flatnonzero(~is_start).tolist():
        used = lengths[number] + (lengths[number - 1] if is_start[number - 1] else used)
        is_start[number] = used > capacity
    return np.flatnonzero(is_start)


def permutation(count: int, *seed: int) -> np.ndarray:
    # numpy promises that RandomState, unlike Generator, never changes its stream. A resume relies on that.
    return np.random.RandomState(list(seed)).permutation(count)

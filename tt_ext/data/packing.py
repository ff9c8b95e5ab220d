"""Fills packs with whole documents, keeping close to the order given.

Sorting by length would pack as tightly, but each pack would hold documents of one length, which biases the
steps. Here a pack starts with the oldest buffered documents, and ends with one or two that fill it exactly.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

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

"""Fills packs with whole documents, keeping close to the order given.

Sorting by length packs as tightly, but then each pack holds documents of one length, and steps differ in
kind. Here a pack starts with the oldest waiting documents and ends with one or two that fill it exactly.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

_WINDOW = 8192  # documents to choose from


def pack(lengths: Sequence[int], capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The documents' numbers, pack after pack, and where each pack ends among them."""
    waiting = _Waiting(capacity)
    arrivals = iter(enumerate(lengths))
    order: list[int] = []
    ends: list[int] = []
    while waiting.top_up(arrivals):
        room = capacity
        while chosen := waiting.choose(room, first=room == capacity):
            order += [waiting.take(length) for length in chosen]
            room -= sum(chosen)
        ends.append(len(order))
    return np.array(order, dtype=np.int64), np.array(ends, dtype=np.int64)


class _Waiting:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.by_age: OrderedDict[int, int] = OrderedDict()  # number -> length
        self.by_length: defaultdict[int, deque[int]] = defaultdict(deque)
        self.present = 0  # bit n is set if a document of length n waits
        self.mirrored = 0  # the same, as bit capacity - n

    def top_up(self, arrivals: Iterator[tuple[int, int]]) -> bool:
        while len(self.by_age) < _WINDOW and (arrival := next(arrivals, None)):
            number, length = arrival
            self.by_age[number] = length
            if not self.by_length[length]:
                self._flip(length)
            self.by_length[length].append(number)
        return bool(self.by_age)

    def take(self, length: int) -> int:
        number = self.by_length[length].popleft()
        del self.by_age[number]
        if not self.by_length[length]:
            self._flip(length)
        return number

    def choose(self, room: int, first: bool) -> tuple[int, ...]:
        """The lengths to add next; none when nothing fits."""
        longest = (self.present & ((2 << room) - 1)).bit_length() - 1
        if longest < 0:
            return ()
        oldest = next(iter(self.by_age.values()))
        if first:
            return (oldest,)
        if longest == room:
            return (room,)
        longer = (self.present & (self.mirrored >> (self.capacity - room))).bit_length() - 1
        if longer > 0 and (2 * longer != room or len(self.by_length[longer]) > 1):
            return longer, room - longer
        return (oldest,) if room - oldest >= longest else (longest,)

    def _flip(self, length: int) -> None:
        self.present ^= 1 << length
        self.mirrored ^= 1 << (self.capacity - length)

"""The index tables that pair a student's positions with those of a teacher that has another tokenizer.

teacher/alignment/ builds them on the host, and aligned.py computes the loss from them. A model's "position"
is an index into its supervised tokens. docs/cross_tokenizer.md explains the two kinds of term.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# What can come next in an answer: one of 256 bytes, the end of the answer, or any other special token.
STOP, SPECIAL, NUM_SYMBOLS = 256, 257, 258

# The columns that describe one model in a next-byte term.
POSITION = 0  # of the token that holds the byte before
NEXT_POSITION = 1  # of the token that starts at this byte, or -1 if the model is inside a token
FIRST, COUNT = 2, 3  # the range of the sorted vocabulary that begins as the token at POSITION has so far
DEPTH = 4  # how many bytes that is. It is 0 at the start of an answer, which has no byte before.


class SortedVocabulary(NamedTuple):
    """One model's tokens, sorted by their bytes, so that those with a common prefix are a range. No padding."""

    ids: Tensor  # [tokens]
    classes: Tensor  # [tokens]: each one's longest prefix that both models have as a token, or the residual
    symbols: Tensor  # the symbols of all tokens, each token followed by -1
    starts: Tensor  # [tokens]: where each is in `symbols`
    first_symbols: Tensor  # [tokens]
    first_symbol_counts: Tensor  # [NUM_SYMBOLS]


class Vocabularies(NamedTuple):
    student: SortedVocabulary
    teacher: SortedVocabulary
    class_symbols: Tensor  # [classes]: the first symbol of each. The last class is the residual.

    def to(self, device: torch.device) -> "Vocabularies":
        student, teacher = (SortedVocabulary(*(x.to(device) for x in tables)) for tables in self[:2])
        return Vocabularies(student, teacher, self.class_symbols.to(device))


class Terms(NamedTuple):
    """The terms of the loss in one batch, in the order of the text."""

    token_positions: Tensor  # [token terms, 2]: the student's and the teacher's
    dropped: Tensor  # [token terms, NUM_SYMBOLS]: classes that begin with these symbols are left out
    byte_states: Tensor  # [next-byte terms, 2, 5]: the student's and the teacher's, in the columns above
    # [next-byte terms, NUM_SYMBOLS + 1]: the symbols that are outcomes of their own. The last column says
    # whether all other symbols together are one more outcome.
    separate: Tensor
    teacher_positions: Tensor  # The teacher's positions above are indices into this, which skips unused ones.


class Span(NamedTuple):
    """Consecutive positions of the student, and all that their terms use."""

    own: slice
    student: slice  # `own`, and the position after it, which a next-byte term also reads
    teacher: slice
    token_terms: slice
    byte_terms: slice


@dataclass(frozen=True)
class Alignment:
    vocabularies: Vocabularies
    terms: Terms
    # The rest stays on the host, so that slicing the terms never waits for the device.
    token_ends: np.ndarray  # [student positions + 1]: how many token terms come before each position
    byte_ends: np.ndarray  # likewise, for next-byte terms
    range_ends: np.ndarray  # [next-byte terms + 1, 2]: the running total of each model's COUNT
    teacher_starts: np.ndarray  # [student positions]: the first teacher position used from there on
    teacher_ends: np.ndarray  # [student positions]: one past the last teacher position used up to there

    @classmethod
    def of(
        cls,
        vocabularies: Vocabularies,
        num_positions: int,
        token_positions: np.ndarray,
        dropped: np.ndarray,
        byte_states: np.ndarray,
        separate: np.ndarray,
    ) -> "Alignment":
        """From arrays as in `Terms`, but with the teacher's own positions."""
        has_next = byte_states[:, 1, NEXT_POSITION] >= 0
        # Each use of a teacher position, and the student position whose term uses it.
        users = np.concatenate(
            [token_positions[:, 0], byte_states[:, 0, POSITION], byte_states[has_next, 0, POSITION]]
        )
        used = np.concatenate(
            [token_positions[:, 1], byte_states[:, 1, POSITION], byte_states[has_next, 1, NEXT_POSITION]]
        )
        teacher_positions, used = np.unique(used, return_inverse=True)
        token_positions, byte_states = token_positions.copy(), byte_states.copy()
        token_positions[:, 1], byte_states[:, 1, POSITION], byte_states[has_next, 1, NEXT_POSITION] = (
            np.split(used, np.cumsum([len(token_positions), len(byte_states)]))
        )
        starts, ends = np.full(num_positions, len(teacher_positions)), np.zeros(num_positions, np.int64)
        np.minimum.at(starts, users, used)
        np.maximum.at(ends, users, used + 1)

        boundaries = np.arange(num_positions + 1)
        arrays = token_positions, dropped, byte_states, separate, teacher_positions
        return cls(
            vocabularies,
            Terms(*map(torch.from_numpy, arrays)),
            np.searchsorted(token_positions[:, 0], boundaries),
            np.searchsorted(byte_states[:, 0, POSITION], boundaries),
            np.pad(byte_states[:, :, COUNT].cumsum(0), ((1, 0), (0, 0))),
            np.minimum.accumulate(starts[::-1])[::-1],
            np.maximum.accumulate(ends),
        )

    def to(self, device: torch.device) -> "Alignment":
        """Moves the terms. `vocabularies` must be on the device already."""
        # From pageable memory, a copy to a GPU would wait for the kernels before it.
        on_host = [x.pin_memory() if device.type == "cuda" else x for x in self.terms]
        return dataclasses.replace(self, terms=Terms(*(x.to(device, non_blocking=True) for x in on_host)))

    def spans(self, size: int, within: slice | None = None) -> Iterator[Span]:
        """Splits the student's positions so that neither model has much more than `size` in a span."""
        num_positions = len(self.teacher_starts)
        start, stop = (0, num_positions) if within is None else (within.start, within.stop)
        while start < stop:
            teacher_start = int(self.teacher_starts[start])
            by_teacher = int(np.searchsorted(self.teacher_ends, teacher_start + size, side="right"))
            end = max(start + 1, min(start + size, stop, by_teacher))
            yield Span(
                slice(start, end),
                slice(start, min(end + 1, num_positions)),
                slice(teacher_start, max(teacher_start, int(self.teacher_ends[end - 1]))),
                slice(int(self.token_ends[start]), int(self.token_ends[end])),
                slice(int(self.byte_ends[start]), int(self.byte_ends[end])),
            )
            start = end

"""Holds out a fraction of the rows for validation, and finds the same rows again when a run is resumed or evaluated.

The draw is among the rows that give a document. Which rows do depends on the rules and settings of the day, so a run
records those that did not. Any later draw leaves out the same ones, and so gives the same rows.
"""

import base64
import zlib
from dataclasses import dataclass

import numpy as np

from tt_ext.data.corpus import Corpus, permutation
from tt_ext.errors import UserError


@dataclass(frozen=True)
class Holdout:
    fraction: float
    rows: int  # of the sources, when it was drawn
    excluded: str  # a compressed bit for each row, set for those that took no part in the draw

    @classmethod
    def among(cls, candidates: np.ndarray, rows: int, fraction: float) -> "Holdout":
        """`candidates` are positions among the sources' rows, as in `Corpus.source_rows`."""
        is_excluded = np.ones(rows, dtype=bool)
        is_excluded[candidates] = False
        return cls(
            fraction, rows, base64.b64encode(zlib.compress(np.packbits(is_excluded).tobytes())).decode()
        )

    @classmethod
    def draw(cls, corpus: Corpus, fraction: float) -> "Holdout":
        candidates = np.unique(corpus.source_rows)
        if len(candidates) < 2:
            raise UserError("The data has one row, so none can be held out. Add rows, or set val_data=null.")
        return cls.among(candidates, corpus.counts.rows, fraction)

    def held_rows(self) -> np.ndarray:
        """Their positions, in order. The draw ignores the run's seed, so that runs are comparable."""
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.excluded)), dtype=np.uint8)
        candidates = np.flatnonzero(np.unpackbits(bits, count=self.rows) == 0)
        count = min(len(candidates) - 1, max(1, round(len(candidates) * self.fraction)))
        return np.sort(candidates[permutation(len(candidates), 0)[:count]])

    def split(self, corpus: Corpus) -> tuple[Corpus, Corpus]:
        """The training documents, and the held-out ones."""
        is_held = np.isin(corpus.source_rows, self.held_rows())
        if is_held.all():
            raise UserError(
                "Only rows that the run holds out are left, so there is none to train on. "
                "Put the data and its settings back as they were."
            )
        return corpus.select(~is_held), corpus.select(is_held)

"""Which rows an epoch has: those not held out, with or without the prompts, and each data set's share of them.

The draw is among the rows that give a document. Which rows do depends on the rules and settings of the day, so a run
records those that did not. Any later draw leaves out the same ones, and so gives the same rows.

Each function also returns the notices that tell the user.
"""

import base64
import functools
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tt_ext.config.blocks import DataConfig
from tt_ext.data.accounting import Notice, only_prompts_error
from tt_ext.data.corpus import Corpus, PackedDataset, permutation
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


def training_documents(corpus: Corpus, config: DataConfig) -> tuple[Corpus, list[Notice]]:
    is_prompt, fraction = corpus.is_prompt, config.on_policy.fraction
    if not (count := int(is_prompt.sum())):
        return corpus, []
    start = f"{count:,} prompts have no answer"
    if config.on_policy.is_every_step:
        # A chat that ends with a user turn is answered there. Its earlier answers are often few-shot examples.
        rows = corpus.row_starts().cumsum()
        kept = corpus.select(is_prompt | ~np.isin(rows, rows[is_prompt]))
        return kept, [Notice(f"{start}. The student answers them, since every step is on-policy.")]
    if is_prompt.all() and fraction and config.on_policy.start:
        raise UserError(
            "on_policy.start needs answers for the off-policy steps, but the training data has only prompts. Have "
            "the teacher answer them with `tune run tt_ext/generate`, or set on_policy.start=0 on_policy.fraction=1."
        )
    if is_prompt.all():
        raise only_prompts_error("The training data", corpus)
    if fraction == 0:
        text = (
            f"{start}, and are left out, since no step is on-policy. To use them, set on_policy.fraction, or have "
            "the teacher answer them with `tune run tt_ext/generate`."
        )
        return corpus.answered(), [Notice(text, "warning")]
    text = (
        f"{start}. On-policy steps use them. An off-policy step skips its prompts and trains on its answered rows; "
        "if it has none, it becomes an on-policy step."
    )
    return corpus, [Notice(text)]


def validation_prompts(held_out: Corpus, config: DataConfig) -> tuple[Corpus | None, list[Notice]]:
    """The held-out prompts that validation has the student answer, if any."""
    prompts = held_out.prompts()
    if not len(prompts):
        return None, []
    start = f"{len(prompts):,} validation prompts have no answer"
    if not config.can_score_samples:
        text = f"{start}, and no teacher runs that could score the student's. Only evaluation uses them."
        return None, [Notice(text)]
    if not config.on_policy.fraction and len(prompts) < len(held_out):
        text = f"{start}. Validation uses the answered rows, and only evaluation uses the prompts."
        return None, [Notice(text)]
    text = f"{start}. Validation takes the KD loss on the student's own answers, under fixed seeds."
    return prompts, [Notice(text)]


_EPOCHS_KEPT = 4


def shares_of(weights: Sequence[Any]) -> list[float] | None:
    """The weights, scaled to add up to 1. None if no data set has one."""
    if all(weight is None for weight in weights):
        return None
    for number, weight in enumerate(weights):
        if weight is None:
            raise UserError(
                f"dataset[{number}] has no weight. Give every data set a weight, or none of them."
            )
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(
                f"dataset[{number}].weight is {weight!r}, but it must be a finite number, 0 or more."
            )
    if not any(weights):
        raise UserError("Every dataset's weight is 0. Raise at least one.")
    return [weight / sum(weights) for weight in weights]


def with_a_share(corpus: Corpus, shares: Sequence[float]) -> Corpus:
    """The documents of the data sets whose weight is not 0."""
    return corpus.select(np.asarray(shares)[corpus.store_numbers] > 0)


class MixedDataset(PackedDataset):
    """The packs of a mix's first epoch. Each later epoch takes the next rows, and is packed when it is needed."""

    def __init__(
        self, corpus: Corpus, shares: Sequence[float], capacity: int | None, shuffle: bool, answer_length: int
    ) -> None:
        """`corpus` has one store for each share."""
        first, self.summary = mix(corpus, shares, 0)
        super().__init__(first, capacity, shuffle, answer_length)
        self.all_epochs = with_a_share(corpus, shares)

        # The guard scores earlier steps again, so more than the current epoch is in use.
        @functools.lru_cache(maxsize=_EPOCHS_KEPT)
        def later(epoch: int) -> PackedDataset:
            return PackedDataset(mix(corpus, shares, epoch)[0], capacity, shuffle, answer_length)

        self._later = later

    def for_epoch(self, epoch: int) -> PackedDataset:
        return self._later(epoch) if epoch and any(entry["left_out"] for entry in self.summary) else self


def mix(corpus: Corpus, shares: Sequence[float], epoch: int) -> tuple[Corpus, list[dict[str, Any]]]:
    """The rows of an epoch, and a summary for each data set.

    An epoch has as many rows as the data sets with a share have together. Each is repeated whole as often as its
    share allows. The rest comes from a fixed order of its rows, from where the epoch before stopped. As with held-out
    rows, that order ignores the run's seed.
    """
    starts = np.flatnonzero(corpus.row_starts())
    sizes = np.diff(starts, append=len(corpus))
    store_of_row = corpus.store_numbers[starts]
    supervised = np.add.reduceat(corpus.column("supervised"), starts)
    total = np.count_nonzero(np.asarray(shares)[store_of_row])
    taken, progress, summary = [], [], []
    for number, share in enumerate(shares):
        rows, source = np.flatnonzero(store_of_row == number), _name(corpus.stores[number].parts)
        if share and not len(rows):
            raise UserError(
                f"dataset[{number}] ({source}) has a weight, but no row to train on. Rows with no answer need "
                "on_policy.fraction above 0, or answers from `tune run tt_ext/generate`. Or set its weight to 0."
            )
        count = max(1, round(share * total)) if share else 0
        copies, rest = divmod(count, max(1, len(rows)))
        sample = np.sort(np.roll(permutation(len(rows), 0, number), -epoch * rest)[:rest])
        taken.append(np.concatenate([np.tile(rows, copies), rows[sample]]))
        progress.append((np.arange(count) + 0.5) / max(1, count))
        summary.append(
            {"source": source, "share": share, "rows": len(rows), "rows_per_epoch": count}
            | {"repeated": max(0, count - len(rows)), "left_out": max(0, len(rows) - count)}
            | {"supervised_tokens": int(supervised[taken[-1]].sum())}
        )
    # The data sets are interleaved evenly, so that the shares also hold for each part of an unshuffled epoch.
    order = np.concatenate(taken)[np.argsort(np.concatenate(progress), kind="stable")]
    offsets = sizes[order].cumsum() - sizes[order]
    documents = np.arange(sizes[order].sum()) + np.repeat(starts[order] - offsets, sizes[order])
    return corpus.select(documents), summary


def describe(summary: Sequence[dict[str, Any]]) -> list[str]:
    """A sentence for each data set."""
    rows, tokens = (sum(entry[key] for entry in summary) for key in ("rows_per_epoch", "supervised_tokens"))
    sentences = []
    for entry in summary:
        sentence = f"{entry['source']} gives {entry['rows_per_epoch'] / rows:.1%} of an epoch's rows"
        if tokens:
            sentence += f" and {entry['supervised_tokens'] / tokens:.1%} of its supervised tokens"
        if entry["repeated"]:
            times = entry["rows_per_epoch"] / entry["rows"]
            sentence += f": its {entry['rows']:,} rows are repeated, {times:,.2f} times on average"
        elif entry["left_out"] and entry["share"]:
            epochs = math.ceil(entry["rows"] / entry["rows_per_epoch"])
            sentence += (
                f": each epoch takes the next {entry['rows_per_epoch']:,} of its {entry['rows']:,} rows, "
                f"so {epochs:,} epochs see them all"
            )
        sentences.append(f"{sentence}.")
    return sentences


def _name(parts: Sequence[str]) -> str:
    return parts[0] + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")

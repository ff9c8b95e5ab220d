"""Mixes several data sets by `weight`: each one's share of the rows of an epoch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tt_ext.data.corpus import Corpus, permutation
from tt_ext.errors import UserError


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


def mix(corpus: Corpus, shares: Sequence[float]) -> tuple[Corpus, list[dict[str, Any]]]:
    """The rows of an epoch, and a summary for each data set. `corpus` has one store for each share.

    An epoch has as many rows as the data sets with a share have together. Each is repeated whole as often as its
    share allows, and a sample of its rows fills the rest. As with `hold_out`, the sample ignores the run's seed.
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
        sample = np.sort(permutation(len(rows), 0, number)[:rest])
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
        elif entry["left_out"]:
            sentence += f": {entry['left_out']:,} of its {entry['rows']:,} rows are left out, in every epoch"
        sentences.append(f"{sentence}.")
    return sentences


def _name(parts: Sequence[str]) -> str:
    return parts[0] + (f" and {len(parts) - 1} more" if len(parts) > 1 else "")

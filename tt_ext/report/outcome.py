"""What a run achieved, in the sentences that its closing lines and its report share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tt_ext.guard.divergence import exceeds
from tt_ext.report.metrics import Line

_VISIBLE = 1e-4  # Losses are shown with four decimals.


@dataclass(frozen=True)
class UpdateCounts:
    steps: int
    updates: int  # that the model holds
    skipped: int
    unsupervised: int
    recovered: int
    rollbacks: int

    @property
    def lost(self) -> int:
        return self.steps - self.updates - self.skipped - self.unsupervised

    def __str__(self) -> str:
        details = {
            "skipped by the guard": self.skipped,
            "with no supervised token": self.unsupervised,
            "recovered by a rerun": self.recovered,
        }
        lost = f"{self.lost:,} lost" + (f" in {self.rollbacks} rollback(s)" if self.rollbacks else "")
        rest = "".join(f", {count:,} {what}" for what, count in details.items() if count)
        return f"The model holds {self.updates:,} updates from {self.steps:,} steps: {lost}{rest}."


@dataclass(frozen=True)
class Criterion:
    """What makes one validation better than another. run.json has it if `metric_for_best_model` is set."""

    name: str = "val_loss"  # in metrics.jsonl
    greater_is_better: bool = False
    settings: dict[str, Any] | None = None  # what else the value depends on

    @classmethod
    def of_run(cls, record: dict[str, Any]) -> "Criterion | None":
        return cls(**stored) if (stored := record.get("best_metric")) else None

    def cost(self, line: Line) -> float:
        """Lower is better."""
        if not isinstance(value := line.get(self.name), int | float) or not math.isfinite(value):
            return math.inf
        return -value if self.greater_is_better else value


def best_validation(validations: Sequence[Line], criterion: Criterion | None = None) -> Line | None:
    """By default, the one with the lowest finite loss. Of equals, that with the lowest loss, and then the latest."""
    cost = (criterion or Criterion()).cost
    finite = [line for line in validations if cost(line) < math.inf]
    return min(reversed(finite), key=lambda line: (cost(line), _loss(line)), default=None)


def since_baseline(validations: Sequence[Line]) -> Sequence[Line]:
    """Losses from before a change of the objective cannot be compared with later ones."""
    return validations[
        max((n for n, line in enumerate(validations) if line.get("new_baseline")), default=0) :
    ]


def validation_warning(validations: Sequence[Line]) -> str | None:
    """What a user should know of the last validation, though it is no reason to export another step."""
    if len(validations) < 2:
        return None
    first, last = validations[0], validations[-1]
    before, after = (_finite_or_worst(line.get("val_class_loss")) for line in (first, last))
    change = f"went from {before:.4f} at step {first['step']:,} to {after:.4f} at step {last['step']:,}"
    if _loss(last) == math.inf and after < math.inf:
        return (
            "The teacher gave NaN or infinity in the last validation. The student's class loss, which needs no "
            f"teacher, {change}."
        )
    if _loss(last) <= _loss(first) + _VISIBLE and exceeds(after, before, None):
        return (
            f"The student ended worse on the validation labels: its class loss {change}. "
            "Check that the teacher suits this data."
        )
    return None


def _loss(line: Line) -> float:
    return _finite_or_worst(line["val_loss"])


def _finite_or_worst(loss: float | None) -> float:
    """metrics.jsonl stores NaN as null."""
    return math.inf if loss is None or math.isnan(loss) else loss

"""Have the weights diverged?

A bad step does not say so: the data or the teacher may be at fault. The evidence comes from reference batches:
those of healthy steps from all over the run. Divergence makes the weights worse on all of them. New data makes
them worse on some and better on others, which is forgetting, and no reason to roll back.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tt_ext.data.loader import Cursor
from tt_ext.guard.diagnosis import HUGE_WEIGHT
from tt_ext.guard.health import SpikeDetector, StepMetrics
from tt_ext.runtime.execution_mode import ExecutionMode

DEFAULT_SPIKE_FACTOR = 10.0
_TREND_STEPS = 6
_MAX_SPREAD, _MAX_RECENT = 8, 2  # reference steps
# How far above the lowest loss a checkpoint may score, as a fraction of the margin of `exceeds`. The second
# is larger, so that a checkpoint which was good when it was saved also qualifies as a rollback target.
_GOOD_WHEN_SAVED, _GOOD_AS_TARGET = 0.25, 0.5


class Losses(NamedTuple):
    """Per token, on one batch."""

    loss: float
    class_loss: float  # needs no teacher, so it stays meaningful when the teacher fails


class Score(NamedTuple):
    """One set of weights on the reference batches."""

    by_batch: Sequence[Losses]
    # Huge weights can give a finite loss: a norm layer overflows, and outputs zeros.
    largest_weight: float = 0.0

    @property
    def mean(self) -> Losses:
        return Losses(*(sum(values) / len(values) for values in zip(*self.by_batch, strict=True)))


class ReferenceStep(NamedTuple):
    cursor: Cursor  # the data loader's position before this step
    losses: Losses | None  # before its update. None for an on-policy step, which trained on other text.
    on_samples: bool = False  # Weights are scored on their own samples, even if its rows have answers.

    def to_json(self) -> dict[str, Any]:
        losses = self.losses and {"loss": self.losses.loss, "class_loss": self.losses.class_loss}
        return {"cursor": self.cursor.to_json(), "losses": losses} | (
            {"on_samples": True} if self.on_samples else {}
        )

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "ReferenceStep":
        losses = record["losses"]
        return cls(
            Cursor.from_json(record["cursor"]),
            losses and Losses(losses["loss"], losses["class_loss"]),
            record.get("on_samples", False),
        )


@dataclass
class ReferenceSteps:
    """A few healthy steps that are evenly spread over the run, and the most recent ones."""

    spread: list[ReferenceStep] = field(default_factory=list)
    recent: list[ReferenceStep] = field(default_factory=list)
    seen: int = 0
    stride: int = 1

    def add(self, step: ReferenceStep) -> None:
        if self.seen % self.stride == 0:
            self.spread.append(step)
        if len(self.spread) > _MAX_SPREAD:
            self.spread, self.stride = self.spread[::2], 2 * self.stride
        self.recent, self.seen = [*self.recent, step][-_MAX_RECENT:], self.seen + 1

    def all(self) -> list[ReferenceStep]:
        """Oldest first. A checkpoint of format version 1 lists none, and the run's first step stands in."""
        return list(dict.fromkeys([*self.spread, *self.recent])) or [ReferenceStep(Cursor(), None)]

    def to_json(self) -> dict[str, Any]:
        lists = {"spread": self.spread, "recent": self.recent}
        steps = {name: [step.to_json() for step in found] for name, found in lists.items()}
        return steps | {"seen": self.seen, "stride": self.stride}

    @classmethod
    def from_json(cls, record: dict[str, Any] | None) -> "ReferenceSteps":
        if record is None:
            return cls()
        spread, recent = (list(map(ReferenceStep.from_json, record[name])) for name in ("spread", "recent"))
        return cls(spread, recent, record["seen"], record["stride"])


class Differentiable(Protocol):
    def forward_backward(self, mode: ExecutionMode, loss_scale: float = 1.0) -> StepMetrics:
        """Clears the gradients, then runs all micro-batches. The gradients stay until the next call."""


class WeightHistory(Protocol):
    """Scores weights on the batches of reference steps, and leaves the current ones as they are. All ranks call it."""

    def score_current(self, steps: Sequence[ReferenceStep], whole_steps: bool = False) -> Score:
        """On each step's first micro-batch, unless `whole_steps`: that keeps the check short."""

    def score_earlier(self, steps: Sequence[ReferenceStep]) -> dict[int, Score]:
        """By checkpoint step. Step 0 stands for the initial weights."""

    def step_on(self, reference: ReferenceStep, number: int) -> Differentiable:
        """The reference step's batches, to be run as step `number`."""

    def has_teacher_changed(self) -> bool:
        """Does it give other outputs than when the run started, for the same tokens?"""


def exceeds(loss: float, reference: float, spike_factor: float | None, share: float = 1.0) -> bool:
    """Is `loss` above `reference` by more than `share` of the margin? False for NaN.

    At the default spike factor the margin is half a nat, or a quarter of the reference if that is more.
    """
    margin = max(0.5, abs(reference) / 4) * (spike_factor or DEFAULT_SPIKE_FACTOR) / DEFAULT_SPIKE_FACTOR
    return loss > reference + share * margin


def is_far_worse(losses: Losses, reference: Losses, spike_factor: float | None) -> bool:
    # Both must have risen: distillation may raise the class loss alone, and a bad teacher the total alone.
    return all(exceeds(*pair, spike_factor) for pair in zip(losses, reference, strict=True))


def worse_than_in_training(
    current: Score, steps: Sequence[ReferenceStep], spike_factor: float | None
) -> float:
    """The share of the reference batches on which the weights are far worse than when they trained on them."""
    pairs = zip(current.by_batch, steps, strict=True)
    return statistics.mean(
        step.losses is not None and is_far_worse(now, step.losses, spike_factor) for now, step in pairs
    )


def is_plainly_healthy(current: Score, steps: Sequence[ReferenceStep], spike_factor: float | None) -> bool:
    """Do the weights still fit every reference batch? Then no checkpoint has to be loaded for a comparison."""
    can_tell = all(step.losses is not None for step in steps) and math.isfinite(current.mean.class_loss)
    return (
        can_tell
        and current.largest_weight < HUGE_WEIGHT
        and not worse_than_in_training(current, steps, spike_factor)
    )


def rollback_target(current: Score, earlier: dict[int, Score], spike_factor: float | None) -> int | None:
    """The newest step that scores about as well as the best, of those that are clearly better than `current`."""
    weight_limit = max(HUGE_WEIGHT, 10 * earlier[0].largest_weight)

    def is_usable(score: Score) -> bool:
        return math.isfinite(score.mean.class_loss) and score.largest_weight < weight_limit

    def is_clearly_better(score: Score) -> bool:
        """Far better on most batches, and far worse on none."""
        pairs = list(zip(current.by_batch, score.by_batch, strict=True))
        wins = sum(is_far_worse(now, then, spike_factor) for now, then in pairs)
        return wins > len(pairs) / 2 and not any(is_far_worse(then, now, spike_factor) for now, then in pairs)

    usable = {step: score for step, score in earlier.items() if is_usable(score)}
    if not usable or (is_usable(current) and not any(map(is_clearly_better, usable.values()))):
        return None
    teacher_works = all(math.isfinite(score.mean.loss) for score in usable.values())
    losses = {
        step: score.mean.loss if teacher_works else score.mean.class_loss for step, score in usable.items()
    }
    best = min(losses.values())
    return max(
        step for step, loss in losses.items() if not exceeds(loss, best, spike_factor, _GOOD_AS_TARGET)
    )


class LossTrend:
    """Notices a training loss that rises too slowly to count as a spike.

    Harder data raises it too, so a rise only asks for the comparison with earlier weights.
    """

    def __init__(self, spike_factor: float | None, window: int) -> None:
        self.spike_factor, self.window = spike_factor, window
        self.losses: deque[float] = deque(maxlen=_TREND_STEPS)
        self.lowest: float | None = None  # the lowest running median; good checkpoints score close to it
        self.baseline: float | None = None  # the same, but raised after a false alarm
        self.false_alarms = 0
        self.hold = 0  # steps for which the baseline stays raised

    def is_rising(self, loss: float) -> bool:
        """Would the running median, with this loss added, exceed the baseline?"""
        if self.spike_factor is None or self.baseline is None:
            return False
        return exceeds(self._level_with(loss), self.baseline, self.spike_factor)

    def add(self, loss: float) -> None:
        level = self._level_with(loss)
        self.losses.append(loss)
        self.lowest = level if self.lowest is None else min(self.lowest, level)
        self.hold = max(0, self.hold - 1)
        if self.baseline is None or (level < self.baseline and not self.hold):
            self.baseline = level

    def accept_rise(self, loss: float, weights_are_healthy: bool) -> None:
        """After a false alarm. Each holds the baseline for twice as long, so noisy data costs few comparisons."""
        self.baseline = self._level_with(loss)
        self.hold = self.window * 2**self.false_alarms
        self.false_alarms += 1
        if weights_are_healthy:
            self.lowest = self.baseline

    def is_near_lowest(self, score: Score) -> bool:
        loss = score.mean.loss
        if self.lowest is None or not (math.isfinite(loss) and score.largest_weight < HUGE_WEIGHT):
            return False
        return not exceeds(loss, self.lowest, self.spike_factor, _GOOD_WHEN_SAVED)

    def _level_with(self, loss: float) -> float:
        # The upper median, so that alternating on-policy and off-policy steps give a steady level.
        return statistics.median_high([*self.losses, loss][-_TREND_STEPS:])

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self.losses),
            "lowest": self.lowest,
            "baseline": self.baseline,
            "false_alarms": self.false_alarms,
            "hold": self.hold,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = deque(state["losses"], maxlen=_TREND_STEPS)
        self.lowest, self.baseline = state["lowest"], state["baseline"]
        self.false_alarms, self.hold = state["false_alarms"], state["hold"]


class LossHistory:
    """All that the guard remembers of the healthy steps that had one objective."""

    def __init__(self, spike_factor: float | None, window: int) -> None:
        self.spikes = SpikeDetector(window, spike_factor)
        self.trend = LossTrend(spike_factor, window)
        self.references = ReferenceSteps()

    def state_dict(self) -> dict[str, Any]:
        return {
            "window": self.spikes.state_dict(),
            "trend": self.trend.state_dict(),
            "references": self.references.to_json(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.spikes.load_state_dict(state["window"])
        self.references = ReferenceSteps.from_json(state.get("references"))
        if "trend" in state:
            self.trend.load_state_dict(state["trend"])
        else:  # Format version 1 has no trend, but the window holds the losses to rebuild it from.
            for metrics in self.spikes.recent:
                self.trend.add(metrics.loss)

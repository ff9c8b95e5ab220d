"""Have the weights diverged?

A bad step does not say so: the data or the teacher may be at fault. The evidence is a comparison on batches
that were healthy a few steps ago. The current weights have been trained on those batches and earlier weights
have not, so if earlier weights still score much better there, training has done harm.
"""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple, Protocol

from tt_ext.guard.diagnosis import HUGE_WEIGHT

DEFAULT_SPIKE_FACTOR = 10.0
_TREND_STEPS = 6
# Shares of the margin. The second is larger, so that a checkpoint which was good when saved is a rollback target.
_GOOD_WHEN_SAVED, _GOOD_AS_TARGET = 0.25, 0.5


class Score(NamedTuple):
    """Mean losses of one set of weights on recently healthy batches."""

    loss: float
    class_loss: float  # needs no teacher, so it stays meaningful when the teacher fails
    largest_weight: float = (
        0.0  # Huge weights can give a finite loss: a norm layer overflows, and outputs zeros.
    )


class WeightHistory(Protocol):
    """Scores weights on recently healthy batches, and leaves the current ones as they are. All ranks call it."""

    def score_current(self) -> Score: ...

    def score_earlier(self) -> dict[int, Score]:
        """By checkpoint step. Step 0 stands for the initial weights."""


def exceeds(loss: float, reference: float, spike_factor: float | None, share: float = 1.0) -> bool:
    """By default the margin is half a nat, or a quarter of the reference if that is more. NaN exceeds nothing."""
    margin = max(0.5, abs(reference) / 4) * (spike_factor or DEFAULT_SPIKE_FACTOR) / DEFAULT_SPIKE_FACTOR
    return loss > reference + share * margin


def rollback_target(current: Score, earlier: dict[int, Score], spike_factor: float | None) -> int | None:
    """The newest step that scores about as well as the best. None unless the current weights are far worse."""
    limit = max(HUGE_WEIGHT, 10 * earlier[0].largest_weight)

    def is_usable(score: Score) -> bool:
        return math.isfinite(score.class_loss) and score.largest_weight < limit

    usable = {step: score for step, score in earlier.items() if is_usable(score)}
    if not usable:
        return None
    teacher_works = all(math.isfinite(score.loss) for score in usable.values())
    losses = {step: score.loss if teacher_works else score.class_loss for step, score in usable.items()}
    best = min(losses, key=losses.__getitem__)
    # Both must have risen: distillation may raise the class loss alone, and a bad teacher the total alone.
    is_worse = all(exceeds(*pair, spike_factor) for pair in zip(current[:2], usable[best][:2], strict=True))
    if is_usable(current) and not is_worse:
        return None
    return max(
        step for step in losses if not exceeds(losses[step], losses[best], spike_factor, _GOOD_AS_TARGET)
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

    def accept_rise(self, loss: float, weights_are_best: bool) -> None:
        """After a false alarm. Each holds the baseline for twice as long, so noisy data costs few comparisons."""
        self.baseline = self._level_with(loss)
        self.hold = self.window * 2**self.false_alarms
        self.false_alarms += 1
        if weights_are_best:
            self.lowest = self.baseline

    def is_near_lowest(self, score: Score) -> bool:
        if self.lowest is None or not (math.isfinite(score.loss) and score.largest_weight < HUGE_WEIGHT):
            return False
        return not exceeds(score.loss, self.lowest, self.spike_factor, _GOOD_WHEN_SAVED)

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

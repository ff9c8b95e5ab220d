"""Warns when the student's samples become much shorter, or stop much less often, than earlier in the run.

The KD loss does not show either: a student that answers nothing, or repeats itself, is easy for a teacher to predict.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tt_ext.runtime.logging import logger

_MIN_STEPS = 3  # of the recent steps, and of the earlier ones
# In completions. A small window sees a sharp fall soon, and a large one sees through noise.
_WINDOWS = (16, 64, 256)
_RATIO = 0.5  # A collapse is a fall below this share of the earlier mean,
_MIN_Z_SCORE = 4.5  # by this many standard errors, since the test is repeated at every step.
_QUIET_STEPS = 50  # on-policy steps with no collapse, after which a new one gets a new warning
_MAX_UNFINISHED = 256  # completions from the start of a run

_MESSAGES = {
    "completion_length": (
        "the student's samples have shrunk from {earlier:.1f} to {recent:.1f} tokens. Unless the teacher's answers "
        "are that short, the student is learning to stop early."
    ),
    "stop_rate": (
        "only {recent:.0%} of the student's samples stop, down from {earlier:.0%}. If the teacher's answers are "
        "long, raise on_policy.max_new_tokens. Otherwise the student is learning to run on."
    ),
}
_FIELDS = ("step", "completions", "completion_length", "completion_length_std", "stop_rate")


class CollapseMonitor:
    def __init__(self, earlier_lines: Iterable[Mapping[str, Any]] = ()) -> None:
        """`earlier_lines` are the metrics of the run that is being resumed."""
        # For each metric and step: the number of completions, their mean, and their mean square.
        self._history: dict[str, list[tuple[float, float, float]]] = {name: [] for name in _MESSAGES}
        self._last_collapse: dict[str, int] = {}
        for line in earlier_lines:
            self._add(line)

    def observe(self, line: Mapping[str, Any]) -> None:
        if not self._add(line):
            return
        self._warn_if_none_stop()
        for name, history in self._history.items():
            if (means := _find_collapse(np.array(history))) is None:
                continue
            if len(history) - self._last_collapse.get(name, -_QUIET_STEPS) > _QUIET_STEPS:
                finding = _MESSAGES[name].format(earlier=means[0], recent=means[1])
                logger.warning(
                    f"by step {line['step']}, {finding} To stop that, go back to an earlier checkpoint, and lower "
                    "optimizer.lr or on_policy.fraction."
                )
            self._last_collapse[name] = len(history)

    def _warn_if_none_stop(self) -> None:
        """A stop rate that is zero from the start cannot fall. This warns once, as the count passes the limit."""
        counts, rates, _ = np.array(self._history["stop_rate"]).T
        if not rates.any() and counts[:-1].sum() < _MAX_UNFINISHED <= counts.sum():
            logger.warning(
                f"none of the student's first {counts.sum():,.0f} samples stopped, so it learns nothing about how "
                "an answer ends. Unless the data is plain text, raise on_policy.max_new_tokens."
            )

    def _add(self, line: Mapping[str, Any]) -> bool:
        if not all(isinstance(line.get(field), int | float) for field in _FIELDS) or not line["completions"]:
            return False
        count, length, rate = line["completions"], line["completion_length"], line["stop_rate"]
        self._history["completion_length"].append(
            (count, length, length**2 + line["completion_length_std"] ** 2)
        )
        self._history["stop_rate"].append((count, rate, rate))
        return True


def _find_collapse(history: np.ndarray) -> tuple[float, float] | None:
    """The earlier mean and the recent one, if the fall between them is both large and no accident."""
    newest_first = history[::-1]
    for window in _WINDOWS:
        size = max(_MIN_STEPS, int(np.searchsorted(newest_first[:, 0].cumsum(), window)) + 1)
        recent, before = newest_first[:size], newest_first[size:]
        if len(before) < _MIN_STEPS:
            break
        # All earlier steps show a slow fall. The last few show a fall from a level that was reached only lately.
        for earlier in (before, before[: 4 * size]):
            (earlier_mean, _), (recent_mean, _) = _moments(earlier), _moments(recent)
            _, variance = _moments(np.concatenate([earlier, recent]))
            error = np.sqrt(variance * (1 / earlier[:, 0].sum() + 1 / recent[:, 0].sum()))
            if recent_mean < _RATIO * earlier_mean and earlier_mean - recent_mean > _MIN_Z_SCORE * error:
                return earlier_mean, recent_mean
    return None


def _moments(steps: np.ndarray) -> tuple[float, float]:
    """The mean and the variance over all completions of these steps."""
    mean, mean_square = np.average(steps[:, 1:], axis=0, weights=steps[:, 0])
    return mean, max(0.0, mean_square - mean**2)

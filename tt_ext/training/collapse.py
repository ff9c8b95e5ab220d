"""Warns when the student's samples shrink, grow, run on or loop.

The KD loss shows none of these: a student that answers nothing, or repeats itself, is easy for a teacher to predict.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tt_ext.runtime.logging import logger

MANY_LOOPS = 0.2  # of the samples
_NGRAM, _SHORTEST_LOOP, _REPEATED_SHARE = 8, 32, 0.7

_MIN_STEPS = 3  # of the recent steps, and of the earlier ones
# In completions. A small window sees a sharp change soon, and a large one sees through noise.
_WINDOWS = (16, 64, 256)
_FACTOR = 2  # A collapse changes a mean by this factor,
_MIN_Z_SCORE = 4.5  # and by this many standard errors, since the test is repeated at every step.
# Healthy samples grow too, up to the length of good answers. Without those, only being cut off tells.
_LONGER_THAN_ANSWERS, _FEWER_STOPS = 1.5, 0.2
_QUIET_STEPS = 50  # on-policy steps with no collapse, after which a new one gets a new warning
_MAX_UNFINISHED = 256  # completions from the start of a run

_FIELDS = ("step", "completions", "completion_length", "completion_length_std", "stop_rate")


def repeats_itself(tokens: Sequence[int]) -> bool:
    """Whether most stretches of 8 tokens in the second half came earlier."""
    if len(tokens) < _SHORTEST_LOOP:
        return False
    ngrams = [tuple(tokens[at : at + _NGRAM]) for at in range(len(tokens) - _NGRAM + 1)]
    half = len(ngrams) // 2
    return len(set(ngrams[half:]) - set(ngrams[:half])) <= (1 - _REPEATED_SHARE) * (len(ngrams) - half)


class _Samples(NamedTuple):
    """Means over the completions of one step, or of several."""

    size: float
    length: float
    squared_length: float
    stop_rate: float
    loop_rate: float
    answer_length: float  # of the data's answers; 0 if it has none

    @classmethod
    def of(cls, steps: np.ndarray) -> "_Samples":
        means = np.average(steps[:, 1:-1], axis=0, weights=steps[:, 0])
        answered = steps[steps[:, -1] > 0]
        answer_length = np.average(answered[:, -1], weights=answered[:, 0]) if len(answered) else 0
        return cls(steps[:, 0].sum(), *means, answer_length)  # type: ignore[call-arg]


def _has_grown(earlier: _Samples, recent: _Samples) -> bool:
    if recent.length < _FACTOR * earlier.length:
        return False
    if recent.answer_length:
        return recent.length > _LONGER_THAN_ANSWERS * recent.answer_length
    return recent.stop_rate < earlier.stop_rate - _FEWER_STOPS


class _Fault(NamedTuple):
    kind: str  # Faults of one kind share a warning.
    field: str  # whose change must be no accident
    is_found: Callable[[_Samples, _Samples], bool]  # from the earlier samples and the recent ones
    message: str


_FAULTS = (
    _Fault(
        "short",
        "length",
        lambda earlier, recent: _FACTOR * recent.length < earlier.length,
        "the student's samples have shrunk from {earlier.length:.1f} to {recent.length:.1f} tokens. Unless the "
        "teacher's answers are that short, the student is learning to stop early.",
    ),
    _Fault(
        "loop",
        "loop_rate",
        lambda earlier, recent: (
            recent.loop_rate > max(_FACTOR * earlier.loop_rate, earlier.loop_rate + MANY_LOOPS)
        ),
        "{recent.loop_rate:.0%} of the student's samples repeat themselves until they are cut off, up from "
        "{earlier.loop_rate:.0%}.",
    ),
    _Fault(
        "long",
        "stop_rate",
        lambda earlier, recent: _FACTOR * recent.stop_rate < earlier.stop_rate,
        "only {recent.stop_rate:.0%} of the student's samples stop, down from {earlier.stop_rate:.0%}. If the "
        "teacher's answers are long, raise on_policy.max_new_tokens. Otherwise the student is learning to run on.",
    ),
    _Fault(
        "long",
        "length",
        _has_grown,
        "the student's samples have grown from {earlier.length:.1f} to {recent.length:.1f} tokens, and "
        "{recent.stop_rate:.0%} of them stop. Unless the teacher's answers are that long, "
        "the student is learning to run on.",
    ),
)


class CollapseMonitor:
    def __init__(self, earlier_lines: Iterable[Mapping[str, Any]] = ()) -> None:
        """`earlier_lines` are the metrics of the run that is being resumed."""
        self._history: list[_Samples] = []
        self._last_found: dict[str, int] = {}
        for line in earlier_lines:
            self._add(line)

    @property
    def many_loop(self) -> bool:
        """Of the latest samples."""
        if not self._history:
            return False
        newest_first = np.array(self._history[::-1])
        return _Samples.of(newest_first[: _steps_for(_WINDOWS[0], newest_first)]).loop_rate >= MANY_LOOPS

    def observe(self, line: Mapping[str, Any]) -> None:
        if not self._add(line):
            return
        history, count = np.array(self._history), len(self._history)
        _warn_if_none_stop(history)
        for earlier, recent in _comparisons(history):
            for fault in _FAULTS:
                if not (fault.is_found(earlier, recent) and _is_no_accident(fault.field, earlier, recent)):
                    continue
                if count - self._last_found.get(fault.kind, -_QUIET_STEPS) > _QUIET_STEPS:
                    logger.warning(
                        f"by step {line['step']}, {fault.message.format(earlier=earlier, recent=recent)} To stop "
                        "that, go back to an earlier checkpoint, and lower on_policy.lr_factor or on_policy.fraction."
                    )
                self._last_found[fault.kind] = count

    def _add(self, line: Mapping[str, Any]) -> bool:
        if not all(isinstance(line.get(field), int | float) for field in _FIELDS) or not line["completions"]:
            return False
        length, deviation = line["completion_length"], line["completion_length_std"]
        loop_rate, answer_length = (line.get(name) or 0 for name in ("loop_rate", "answer_length"))
        self._history.append(
            _Samples(
                line["completions"],
                length,
                length**2 + deviation**2,
                line["stop_rate"],
                loop_rate,
                answer_length,
            )
        )
        return True


def _warn_if_none_stop(history: np.ndarray) -> None:
    """A stop rate that is zero from the start cannot fall. This warns once, as the count passes the limit."""
    samples = _Samples.of(history)
    if not samples.stop_rate and samples.size - history[-1, 0] < _MAX_UNFINISHED <= samples.size:
        logger.warning(
            f"none of the student's first {samples.size:,.0f} samples stopped, so it learns nothing about how "
            "an answer ends. Unless the data is plain text, raise on_policy.max_new_tokens."
        )


def _comparisons(history: np.ndarray) -> Iterator[tuple[_Samples, _Samples]]:
    """Pairs of earlier samples and recent ones."""
    newest_first = history[::-1]
    for window in _WINDOWS:
        size = _steps_for(window, newest_first)
        recent, before = newest_first[:size], newest_first[size:]
        if len(before) < _MIN_STEPS:
            return
        # All earlier steps show a slow change. The last few show a change from a level that was reached only lately.
        for earlier in (before, before[: 4 * size]):
            yield _Samples.of(earlier), _Samples.of(recent)


def _steps_for(completions: int, newest_first: np.ndarray) -> int:
    return max(_MIN_STEPS, int(np.searchsorted(newest_first[:, 0].cumsum(), completions)) + 1)


def _is_no_accident(field: str, earlier: _Samples, recent: _Samples) -> bool:
    both = _Samples.of(np.array([earlier, recent]))
    mean = getattr(both, field)
    variance = max(0.0, (both.squared_length if field == "length" else mean) - mean**2)
    change = getattr(recent, field) - getattr(earlier, field)
    squared_error = variance * (1 / earlier.size + 1 / recent.size)
    if change > 0:
        # Long answers and loops may be rare, and then a few in a row would pass. Their own spread shows that.
        square = recent.squared_length if field == "length" else getattr(recent, field)
        squared_error = max(squared_error, (square - getattr(recent, field) ** 2) / recent.size)
    return abs(change) > _MIN_Z_SCORE * np.sqrt(max(0.0, squared_error))

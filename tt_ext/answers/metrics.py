"""Scores of one answer: the built-in metrics, and the user's own functions."""

import copy
import functools
import inspect
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sacrebleu.metrics import CHRF

from tt_ext.answers.answering import Answer
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.questions import Question
from tt_ext.config import components
from tt_ext.errors import UserError, first_line, suggest

MetricFunction = Callable[..., Any]
"""Takes the keywords `messages`, `completion`, `reference`, `teacher_completion` and `row`. Gives a number or None."""

Scores = list[float | None]  # for each question; None where the metric does not apply

_KEYWORDS = ("messages", "completion", "reference", "teacher_completion", "row")
_CHRF = CHRF()
_NGRAM = 20  # characters, so that it needs no spaces between words
_REPEATED_SHARE = 0.5
_LONGER = 1.5  # times the right answer's length, beyond which repeating is no part of it
_LARGEST_SCORE = 1e100  # The variance of larger ones may overflow.
_OTHER_MEASURES = ("loss", "kl", "judge")
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)
_NOT_JSON: Any = object()


class MetricFailed(UserError):
    """A user's function raised, or returned something that is no score."""


class Case(NamedTuple):
    question: Question
    answer: Answer
    teacher: Answer | None  # the teacher's answer to the same question


class Metric(NamedTuple):
    name: str
    label: str  # as a column's title
    score: Callable[[Case], float | None]
    greater_is_better: bool = True
    is_rate: bool = False  # Each score is 0 or 1.
    compares_with_teacher: bool = False  # If so, the teacher's own score is perfect by definition.


def built_in_metrics(pattern: AnswerPattern | None) -> list[Metric]:
    """Each applies to the rows that have what it needs."""

    def matches(case: Case, expected: str | None) -> float | None:
        if pattern is None or case.question.is_text or pattern.extract(expected) is None:
            return None
        return pattern.matches(case.answer.content, expected)

    def of_teacher(case: Case) -> str | None:
        return case.teacher and _with_calls(case.teacher.content, case.teacher.tool_calls)

    def of_reference(case: Case) -> str | None:
        reference, calls = case.question.reference, case.question.reference_calls
        return None if reference is None else _with_calls(reference, calls)

    rate = functools.partial(Metric, is_rate=True)
    like_teacher = functools.partial(rate, compares_with_teacher=True)
    return [
        rate("exact_match", "exact match", lambda case: matches(case, case.question.reference)),
        like_teacher(
            "teacher_match", "same final answer as the teacher", lambda case: matches(case, of_teacher(case))
        ),
        Metric(
            "chrf_reference", "chrF to the reference", lambda case: _chrf(case.answer, of_reference(case))
        ),
        Metric(
            "chrf_teacher",
            "chrF to the teacher",
            lambda case: _chrf(case.answer, of_teacher(case)),
            compares_with_teacher=True,
        ),
        rate("json_valid", "JSON that parses", _json_valid),
        rate(
            "json_reference",
            "JSON equal to the reference",
            lambda case: _json_match(case.answer, case.question.reference),
        ),
        like_teacher(
            "json_match",
            "JSON equal to the teacher's",
            lambda case: _json_match(case.answer, case.teacher and case.teacher.content),
        ),
        rate("tool_call_valid", "tool calls that parse", _tool_call_valid),
        rate(
            "tool_call_reference",
            "tool calls equal to the reference",
            lambda case: _calls_match(case.answer, case.question.reference_calls),
        ),
        like_teacher(
            "tool_call_match",
            "tool calls equal to the teacher's",
            lambda case: _calls_match(case.answer, case.teacher.tool_calls if case.teacher else ()),
        ),
        rate("repetition", "how often it repeats itself", _repetition, False),
        # Plain text has no turn to end.
        rate(
            "stop_rate",
            "answers that stop",
            lambda case: None if case.question.is_text else case.answer.stopped,
        ),
    ]


def resolve_metrics(
    given: Sequence[str | MetricFunction], pattern: AnswerPattern | None, key: str = "evaluate.metrics"
) -> list[Metric]:
    """From built-in names, dotted paths and functions, in their order. `key` is the setting that gave them."""
    built_in, metrics = {metric.name: metric for metric in built_in_metrics(pattern)}, dict[str, Metric]()
    for entry in given:
        if isinstance(entry, str) and "." not in entry:
            if entry not in built_in:
                raise UserError(
                    f"{key} has '{entry}', which is no built-in metric. {suggest(entry, built_in)} "
                    "Name a function of your own by its dotted path, as in my_metrics.is_polite."
                )
            metrics[entry] = built_in[entry]
            continue
        function = components.at_path(key, entry) if isinstance(entry, str) else entry
        if not callable(function):
            raise UserError(f"{key} has {entry!r}, which is not a function.")
        _check_takes_keywords(key, entry, function)
        name = base = getattr(function, "__name__", type(function).__name__).strip("<>")
        for number in range(2, len(given) + len(built_in) + 2):
            name = f"{base}_{number}" if name in (*metrics, *built_in, *_OTHER_MEASURES) else name
        score = functools.partial(_call_users_function, name, function)
        metrics[name] = Metric(name, name, score, getattr(function, "greater_is_better", True))
    return list(metrics.values())


def score_answers(
    metrics: Sequence[Metric],
    questions: Sequence[Question],
    answers: Sequence[Answer],
    teacher_answers: Sequence[Answer] | None = None,
) -> dict[str, Scores]:
    """By name. A metric that applies to no question is left out."""
    pairs = enumerate(zip(questions, answers, strict=True))
    cases = [Case(*pair, teacher_answers[at] if teacher_answers else None) for at, pair in pairs]
    by_name = {metric.name: list(map(metric.score, cases)) for metric in metrics}
    return {
        name: [None if x is None else float(x) for x in scores]
        for name, scores in by_name.items()
        if any(x is not None for x in scores)
    }


def mean_of(scores: Scores) -> float:
    known = [x for x in scores if x is not None]
    return math.fsum(known) / len(known)


def repeats_itself(text: str) -> bool:
    """Whether over half of its stretches of 20 characters came earlier in it. Runs of white space count once."""
    text = " ".join(text.split())
    count = len(text) - _NGRAM + 1
    return count > 0 and len({text[at : at + _NGRAM] for at in range(count)}) < (1 - _REPEATED_SHARE) * count


def as_text(content: str, calls: Sequence[Mapping[str, Any]]) -> str:
    """For people and their metrics: each tool call follows as a line of JSON, with its name and arguments."""
    lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
    return "\n".join(filter(None, [content, *lines]))


def reference_text(question: Question) -> str | None:
    return None if question.reference is None else as_text(question.reference, question.reference_calls)


def _repetition(case: Case) -> bool:
    """A right answer may be repetitive too, as a table or a list of similar objects is."""
    answer, teacher, right = case.answer, case.teacher, reference_text(case.question)
    if right is None and teacher and teacher.stopped:
        right = as_text(teacher.content, teacher.tool_calls)
    own = as_text(answer.content, answer.tool_calls)
    is_like_right = right is not None and repeats_itself(right) and len(own) <= _LONGER * len(right)
    if answer.stopped and (is_like_right or _json_in(answer.content) is not _NOT_JSON):
        return False
    return repeats_itself(answer.text)


def _check_takes_keywords(key: str, entry: object, function: MetricFunction) -> None:
    try:
        inspect.signature(function).bind(**dict.fromkeys(_KEYWORDS))
    except TypeError as error:
        raise UserError(
            f"{key} has {getattr(entry, '__name__', entry)}, which cannot take the keywords {', '.join(_KEYWORDS)} "
            f"({error}). Give it those, or end its arguments with **_."
        ) from error


def _call_users_function(name: str, function: MetricFunction, case: Case) -> float | None:
    question = case.question
    try:
        # Copies, so that a function that changes its arguments cannot change another's.
        value = function(
            messages=copy.deepcopy(question.messages),
            completion=as_text(case.answer.content, case.answer.tool_calls),
            reference=reference_text(question),
            teacher_completion=case.teacher and as_text(case.teacher.content, case.teacher.tool_calls),
            row=copy.deepcopy(dict(question.row)),
        )
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise MetricFailed(f"The metric {name} raised {cause}, on {question.origin}.") from error
    value = value.item() if getattr(value, "shape", None) == () else value  # of numpy or torch
    if value is not None and not (isinstance(value, numbers.Real) and abs(float(value)) < _LARGEST_SCORE):
        raise MetricFailed(
            f"The metric {name} returned {repr(value)[:80]} on {question.origin}, and not None or a number of "
            "ordinary size."
        )
    return None if value is None else float(value)


def _chrf(answer: Answer, expected: str | None) -> float | None:
    if not (expected and expected.strip()):
        return None
    return _CHRF.sentence_score(_with_calls(answer.content, answer.tool_calls), [expected]).score


def _with_calls(content: str, calls: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(filter(None, [content, *_calls(calls)]))


def _calls(calls: Sequence[Mapping[str, Any]]) -> list[str]:
    """Parallel calls have no order."""
    return sorted(
        _canonical([call["function"]["name"], call["function"].get("arguments") or {}]) for call in calls
    )


def _canonical(value: Any) -> str:
    """Equal for equal JSON values. Python's own comparison would take true for 1."""
    whole = json.loads(
        json.dumps(value), parse_float=lambda text: int(x) if (x := float(text)).is_integer() else x
    )
    return json.dumps(whole, sort_keys=True, ensure_ascii=False)


def _json_in(text: str | None) -> Any:
    """An object or an array that is all of the text, or all of its one code block."""
    text = (text or "").strip()
    text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    try:
        value = json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value if isinstance(value, dict | list) else _NOT_JSON


def _json_valid(case: Case) -> float | None:
    texts = case.teacher and case.teacher.content, case.question.reference
    if all(_json_in(text) is _NOT_JSON for text in texts):
        return None
    return _json_in(case.answer.content) is not _NOT_JSON


def _json_match(answer: Answer, text: str | None) -> float | None:
    if (expected := _json_in(text)) is _NOT_JSON:
        return None
    return (given := _json_in(answer.content)) is not _NOT_JSON and _canonical(given) == _canonical(expected)


def _tool_call_valid(case: Case) -> float | None:
    if not (case.question.reference_calls or (case.teacher and case.teacher.tool_calls)):
        return None
    return bool(case.answer.tool_calls) and not case.answer.has_unreadable_call


def _calls_match(answer: Answer, expected: Sequence[Mapping[str, Any]]) -> float | None:
    if not expected:
        return None
    return not answer.has_unreadable_call and _calls(answer.tool_calls) == _calls(expected)

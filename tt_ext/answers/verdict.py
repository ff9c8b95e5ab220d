"""Is one model better than another? Paired comparisons, and the sentences that a report opens with."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tt_ext.answers.measuring import Measured
from tt_ext.answers.metrics import Scores
from tt_ext.answers.scored_models import AFTER, BEFORE, PROMPTED, TEACHER
from tt_ext.report.evaluation import short_count

Outcome = Literal["better", "worse", "not distinguishable"]

JUDGE = "judge"
# With fewer, even rows that all agree could be chance: 2 / 2**6 is the first power of two below 5%.
_MIN_DIFFERING = 6
_MIN_MORE_REPETITION = 0.1  # of the answers, for that alone to make a model worse
# These reward text that merely overlaps or is easy to predict, which a model can achieve while it repeats itself.
_BLIND_TO_REPETITION = ("chrf_reference", "chrf_teacher", "loss", "kl")
_NAMES = {
    AFTER: "the trained student",
    BEFORE: "the untrained student",
    PROMPTED: "the untrained student with teacher_prompt",
    TEACHER: "the teacher",
}


class Measure(NamedTuple):
    label: str
    greater_is_better: bool = True
    is_rate: bool = False

    def shown(self, value: float, signed: bool = False) -> str:
        if self.is_rate:
            return f"{100 * value:+.1f}" if signed else f"{value:.1%}"
        return f"{value:+.3g}" if signed else f"{value:.4g}"


class Comparison(NamedTuple):
    """Of one model with another, by one measure, over the rows on which both have a score."""

    outcome: Outcome
    mean: float
    other_mean: float
    interval: tuple[float, float] | None  # 95%, of the difference. None for a single row.
    rows: int


def compare(scores: Scores, others: Scores, greater_is_better: bool) -> Comparison | None:
    """By a paired t interval. None if no row has both scores."""
    from scipy import stats  # It is slow to import.

    pairs = np.array([pair for pair in zip(scores, others, strict=True) if None not in pair], dtype=float)
    if not len(pairs):
        return None
    differences, (mean, other_mean) = pairs[:, 0] - pairs[:, 1], pairs.mean(0).tolist()
    if len(pairs) == 1:
        return Comparison("not distinguishable", mean, other_mean, None, 1)
    radius = float(stats.t.ppf(0.975, len(pairs) - 1) * stats.sem(differences))
    low, high = mean - other_mean - radius, mean - other_mean + radius
    outcome: Outcome = "not distinguishable"
    if np.count_nonzero(differences) >= _MIN_DIFFERING and (low > 0 or high < 0):
        outcome = "better" if (low > 0) == greater_is_better else "worse"
    return Comparison(outcome, mean, other_mean, (low, high), len(pairs))


def pairs_to_compare(names: Sequence[str], earlier: Sequence[str] = ()) -> list[tuple[str, str]]:
    """The trained student with each model that every evaluation has, and then each other model with that student.

    `earlier` are the models of earlier stages, in order. Each is also compared with the one that it was made from.
    """
    own = [(AFTER, name) for name in (BEFORE, PROMPTED, TEACHER) if name in names]
    others = [(name, AFTER) for name in names if name not in _NAMES]
    return own + others + [(later, name) for name, later in itertools.pairwise(earlier)]


def choose_measure(
    comparisons: Mapping[str, Comparison], wanted: str | None, questions: int, texts: int
) -> str | None:
    """The user's own choice, or else the most telling one that covers at least half of the questions.

    `texts` of the questions are plain text, where no one continuation is right.
    """
    if wanted in comparisons:
        return wanted
    known = by_preference(comparisons, questions, texts)
    most = max(known, key=lambda name: comparisons[name].rows, default=None)
    return next((name for name in known if 2 * comparisons[name].rows >= questions), most)


def by_preference(comparisons: Mapping[str, Comparison], questions: int, texts: int) -> list[str]:
    """The measures that may decide. The user's references come before the teacher's answers."""

    def if_ever_equal(*names: str) -> list[str]:
        """JSON with free text in it is never equal, however good it is."""
        return [name for name in names if (x := comparisons.get(name)) and (x.mean or x.other_mean)]

    order = ["exact_match", JUDGE, *if_ever_equal("tool_call_reference", "json_reference")]
    order += ["loss"] if 2 * texts > questions else []
    order += ["chrf_reference", *if_ever_equal("tool_call_match", "json_match"), "chrf_teacher", "loss"]
    return [name for name in dict.fromkeys(order) if name in comparisons]


class Verdict(NamedTuple):
    model: str
    against: str
    measure: str | None  # None if the two have no score in common
    comparisons: Mapping[str, Comparison]  # by every measure

    @classmethod
    def of(
        cls, model: str, against: str, measure: str | None, comparisons: Mapping[str, Comparison]
    ) -> "Verdict":
        repetition = comparisons.get("repetition")
        repeats_more = (
            repetition is not None
            and repetition.outcome == "worse"
            and repetition.mean - repetition.other_mean >= _MIN_MORE_REPETITION
        )
        if repeats_more and (
            measure in (None, *_BLIND_TO_REPETITION)
            or comparisons[str(measure)].outcome == "not distinguishable"
        ):
            measure = "repetition"
        return cls(model, against, measure, comparisons)

    @property
    def outcome(self) -> Outcome:
        return self.comparisons[self.measure].outcome if self.measure else "not distinguishable"

    def to_json(self) -> dict[str, Any]:
        by_measure = {name: each._asdict() for name, each in self.comparisons.items()}
        return {
            "model": self.model,
            "against": self.against,
            "outcome": self.outcome,
            "measure": self.measure,
            "by_measure": by_measure,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Verdict":
        comparisons = {name: Comparison(**each) for name, each in stored["by_measure"].items()}
        return cls(stored["model"], stored["against"], stored["measure"], comparisons)

    def sentence(self, measures: Mapping[str, Measure], names: Mapping[str, str] = _NAMES) -> str:
        subject, other = (names.get(name, f"the model {name}") for name in (self.model, self.against))
        if self.measure is None:
            return f"{_capital(subject)} cannot be compared with {other}, with no reference and no teacher."
        found, measure = self.comparisons[self.measure], measures[self.measure]
        relation = (
            "not distinguishable from" if self.outcome == "not distinguishable" else f"{self.outcome} than"
        )
        return f"{_capital(subject)} is {relation} {other}, by {measure.label}: {_figures(found, measure, 'prompt')}."


def sentences(
    verdicts: Sequence[Verdict],
    measures: Mapping[str, Measure],
    lead: Mapping[str, Comparison],
    models: Mapping[str, Measured],
    device: str,
) -> list[str]:
    """The first verdict is of the trained student against the untrained one. `lead` is the teacher's over that one."""
    main, *others = verdicts
    found = [main.sentence(measures), *_disagreements(main, measures)]
    if main.measure and main.measure in lead:
        found.append(
            _share_of_lead(main.comparisons[main.measure], lead[main.measure], measures[main.measure])
        )
    found += [each.sentence(measures) for each in others if each.against != TEACHER or main.measure == JUDGE]
    return [
        *found,
        *_tasks(models[AFTER], models[BEFORE]),
        *_size_and_speed(models[AFTER], models.get(TEACHER), device),
    ]


def compare_task(model: Measured, other: Measured, task: str) -> Comparison | None:
    own, others = model.tasks[task], other.tasks[task]
    if own.by_document is None or others.by_document is None:
        return None
    return compare(list(own.by_document), list(others.by_document), own.greater_is_better)


def _figures(found: Comparison, measure: Measure, unit: str) -> str:
    means = f"{measure.shown(found.mean)} against {measure.shown(found.other_mean)}"
    if found.interval is None:
        return f"{means}, on only one {unit}"
    difference, low, high = (
        measure.shown(x, signed=True) for x in (found.mean - found.other_mean, *found.interval)
    )
    points = " points" if measure.is_rate else ""
    interval = f"paired 95% interval {low} to {high}, over {found.rows:,} {unit}s"
    text = f"{means}, a difference of {difference}{points} ({interval})"
    is_too_few = found.outcome == "not distinguishable" and (found.interval[0] > 0 or found.interval[1] < 0)
    return text + (f", but it takes {_MIN_DIFFERING} that differ to rule out chance" if is_too_few else "")


def _disagreements(verdict: Verdict, measures: Mapping[str, Measure]) -> list[str]:
    found = []
    for outcome in ("worse", "better"):
        labels = [
            measures[name].label for name, each in verdict.comparisons.items() if each.outcome == outcome
        ]
        if labels and outcome != verdict.outcome:
            found.append(f"It is {outcome}, though, by {', and by '.join(labels)}.")
    return found


def _share_of_lead(gain: Comparison, lead: Comparison, measure: Measure) -> str:
    teacher = measure.shown(lead.mean)
    if lead.outcome != "better":
        return f"The teacher, at {teacher}, has no clear lead over the untrained student."
    share = (gain.mean - gain.other_mean) / (lead.mean - lead.other_mean)
    if share < 0:
        return f"The teacher is at {teacher}, and training closed none of its lead."
    chance = ", which may be chance" if gain.outcome == "not distinguishable" else ""
    if share > 1:
        return f"The teacher is at {teacher}, so training closed all of its lead, and more{chance}."
    return f"The teacher is at {teacher}, so training closed {share:.0%} of its lead{chance}."


def _tasks(after: Measured, before: Measured) -> list[str]:
    outcomes = {task: compare_task(after, before, task) for task in after.tasks}
    worse = [
        f"It has got worse at {task}: {_figures(found, Measure(task), 'document')}."
        for task, found in outcomes.items()
        if found and found.outcome == "worse"
    ]
    tested = [task for task, found in outcomes.items() if found]
    return worse or ([f"It has not clearly got worse at {', '.join(tested)}."] if tested else [])


def _size_and_speed(student: Measured, teacher: Measured | None, device: str) -> list[str]:
    if not student.num_params:
        return []
    text = f"The student has {short_count(student.num_params)} parameters"
    if teacher and teacher.num_params:
        text += f", {student.num_params / teacher.num_params:.0%} of the teacher's {short_count(teacher.num_params)}"
    if speed := student.tokens_per_second:
        text += f". On this {device} it writes one answer at {speed:,.0f} tokens a second"
        if teacher and teacher.tokens_per_second:
            text += f", {speed / teacher.tokens_per_second:.1f} times the teacher's {teacher.tokens_per_second:,.0f}"
    return [f"{text}."]


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]

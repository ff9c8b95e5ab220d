"""Scores the models' answers, and gathers all that evaluation.json holds."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tt_ext.answers import verdict
from tt_ext.answers.judge import Judgement
from tt_ext.answers.measuring import Measured
from tt_ext.answers.metrics import Metric, Scores, mean_of, reference_text, score_answers
from tt_ext.answers.questions import Question
from tt_ext.answers.scored_models import AFTER, BEFORE, TEACHER
from tt_ext.answers.token_scores import totals_of
from tt_ext.answers.verdict import JUDGE, Comparison, Measure, Verdict

PREDICTIONS = {
    "loss": Measure("the loss on the reference", greater_is_better=False),
    "kl": Measure("the KL from the teacher", greater_is_better=False),
}
JUDGE_MEASURE = Measure("the share of wins before the judge (model-labelled)", is_rate=True)
_WORSE_ROWS = 20
_Z = statistics.NormalDist().inv_cdf(0.975)

Pair = tuple[str, str]


class Results:
    def __init__(
        self,
        questions: Sequence[Question],
        models: Mapping[str, Measured],
        metrics: Sequence[Metric],
        judged: Mapping[Pair, Sequence[Judgement]],
        wanted: str | None,
        earlier: Sequence[str] = (),
    ) -> None:
        """`wanted` is the measure that the user has put first. `earlier` is as for `pairs_to_compare`."""
        self.questions, self.models, self.metrics = questions, models, metrics
        self.judged, self.wanted = judged, wanted
        self.measures = {x.name: Measure(x.label, x.greater_is_better, x.is_rate) for x in metrics}
        self.measures |= PREDICTIONS | {JUDGE: JUDGE_MEASURE}
        self.scores = {name: self._scores_of(model) for name, model in models.items()}
        self.verdicts = (
            [self._verdict(*pair) for pair in verdict.pairs_to_compare(list(models), earlier)]
            if questions
            else []
        )

    def to_json(self, device: str) -> dict[str, Any]:
        models, main = self.models, self.verdicts[0] if self.verdicts else None
        lead = self._comparisons(TEACHER, BEFORE) if TEACHER in models else {}
        return {
            "verdict": main
            and {
                "outcome": main.outcome,
                "measure": main.measure,
                "sentences": verdict.sentences(self.verdicts, self.measures, lead, models, device),
                "worse_rows": self._worse_rows(main),
            },
            "comparisons": [each.to_json() for each in self.verdicts],
            "models": {
                name: {
                    "source": x.label,
                    "parameters": x.num_params,
                    "bytes": x.file_bytes,
                    "tokens_per_second": x.tokens_per_second,
                }
                for name, x in models.items()
            },
            "measures": self._means(),
            "judge": [self._judge_counts(pair, found) for pair, found in self.judged.items()],
            "tasks": self._tasks(),
            "scores": {name: totals_of(x.row_sums) for name, x in models.items() if x.row_sums},
            "answers": {name: self._summary(name, x) for name, x in models.items() if x.answers},
            "generations": [self._generation(index) for index in range(len(self.questions))],
        }

    def _scores_of(self, model: Measured) -> dict[str, Scores]:
        teacher, scores = self.models.get(TEACHER), {}
        if model.answers:
            scores = score_answers(
                self.metrics, self.questions, model.answers, teacher.answers if teacher else None
            )
        rows = [(model.row_sums or {}).get(question.origin, {}) for question in self.questions]
        for name in PREDICTIONS:
            means: Scores = [
                row[name] / row["tokens"] if math.isfinite(row.get(name, math.nan)) else None for row in rows
            ]
            scores |= {name: means} if any(mean is not None for mean in means) else {}
        return scores

    def _paired(self, model: str, against: str) -> dict[str, tuple[Scores, Scores]]:
        own, others = self.scores[model], self.scores[against]
        paired = {name: (scores, others[name]) for name, scores in own.items() if name in others}
        if judgements := self.judged.get((model, against)):
            wins = [each.score for each in judgements]
            paired[JUDGE] = wins, [None if win is None else 1 - win for win in wins]
        return paired

    def _comparisons(self, model: str, against: str) -> dict[str, Comparison]:
        paired = self._paired(model, against).items()
        found = {name: verdict.compare(*pair, self.measures[name].greater_is_better) for name, pair in paired}
        return {name: comparison for name, comparison in found.items() if comparison}

    def _verdict(self, model: str, against: str) -> Verdict:
        comparisons = self._comparisons(model, against)
        usable = {
            name: found
            for name, found in comparisons.items()
            if name != JUDGE or self._is_judge_usable(model, against)
        }
        measure = verdict.choose_measure(usable, self.wanted, len(self.questions), self._texts)
        return Verdict.of(model, against, measure, comparisons)

    def _is_judge_usable(self, model: str, against: str) -> bool:
        """A judge that always prefers one position gives only ties, which would hide any difference."""
        judgements = self.judged[model, against]
        return 2 * sum(x.score is not None and not x.is_inconsistent for x in judgements) > len(judgements)

    @property
    def _texts(self) -> int:
        return sum(each.is_text for each in self.questions)

    def why_measures_do_not_decide(self) -> list[str]:
        """For those that a user would expect to."""
        if not self.verdicts:
            return []
        main, count = self.verdicts[0], len(self.questions)
        found = [
            f"The judge does not decide between {model} and {against}: for half of the prompts or more, its "
            "reply cannot be read or changes with the order of the answers. Use a stronger judge."
            for model, against in self.judged
            if not self._is_judge_usable(model, against)
        ]
        if self.wanted and self.wanted not in main.comparisons:
            found.append(f"{self.wanted} applies to no held-out row, so it does not decide the verdict.")
        elif not self.wanted:
            preferred = verdict.by_preference(main.comparisons, count, self._texts)
            passed_over = itertools.takewhile(lambda name: 2 * main.comparisons[name].rows < count, preferred)
            found += [
                f"{name} applies to only {main.comparisons[name].rows:,} of {count:,} prompts, so it does not "
                f"decide the verdict. With evaluate.metrics=[{name}] it does."
                for name in passed_over
                if name not in (JUDGE, main.measure)
            ]
        return found

    def _worse_rows(self, main: Verdict) -> list[int]:
        """Places in `generations`, from the largest loss."""
        if main.measure is None:
            return []
        sign = 1 if self.measures[main.measure].greater_is_better else -1
        pairs = enumerate(zip(*self._paired(AFTER, BEFORE)[main.measure], strict=True))
        gains = sorted((sign * (x - y), at) for at, (x, y) in pairs if x is not None and y is not None)
        return [at for gain, at in gains[:_WORSE_ROWS] if gain < 0]

    def _shown_scores(self, name: str) -> dict[str, Scores]:
        perfect = {"kl", *(metric.name for metric in self.metrics if metric.compares_with_teacher)}
        return {key: x for key, x in self.scores[name].items() if name != TEACHER or key not in perfect}

    def _means(self) -> dict[str, Any]:
        shown = {name: self._shown_scores(name) for name in self.models}
        return {
            key: measure._asdict() | {"means": means}
            for key, measure in self.measures.items()
            if (means := {name: mean_of(scores[key]) for name, scores in shown.items() if key in scores})
        }

    def _summary(self, name: str, model: Measured) -> dict[str, Any]:
        assert model.answers
        summary: dict[str, Any] = {
            "stop_rate": statistics.fmean(answer.stopped for answer in model.answers),
            "length": statistics.fmean(answer.length for answer in model.answers),
        }
        for key, scores in self._shown_scores(name).items():
            if key in ("exact_match", "teacher_match"):
                hits = [int(score) for score in scores if score is not None]
                summary[key] = {
                    "rate": mean_of(scores),
                    "interval": wilson_interval(sum(hits), len(hits)),
                    "of": len(hits),
                }
        return summary

    def _judge_counts(self, pair: Pair, judgements: Sequence[Judgement]) -> dict[str, Any]:
        scores = [each.score for each in judgements]
        counts = {"wins": scores.count(1), "losses": scores.count(0), "ties": scores.count(0.5)}
        return {"model": pair[0], "against": pair[1], **counts} | {
            "changed_with_the_order": sum(each.is_inconsistent for each in judgements),
            "unreadable_replies": sum(each.unreadable for each in judgements),
            "not_judged": scores.count(None),
        }

    def _tasks(self) -> dict[str, Any]:
        after, before, found = self.models[AFTER], self.models[BEFORE], {}
        for task, scores in after.tasks.items():
            change = verdict.compare_task(after, before, task)
            values = {
                name: model.tasks[task].value for name, model in self.models.items() if task in model.tasks
            }
            found[task] = {"metric": scores.metric, "values": values, "change": change and change._asdict()}
        return found

    def _generation(self, index: int) -> dict[str, Any]:
        question = self.questions[index]
        row: dict[str, Any] = {
            "origin": question.origin,
            "prompt": question.text,
            "reference": reference_text(question),
        }
        row |= {name: model.answers[index].text for name, model in self.models.items() if model.answers}
        row["scores"] = scores = {
            name: {key: x[index] for key, x in self._shown_scores(name).items() if x[index] is not None}
            for name in self.models
        }
        for (model, against), judgements in self.judged.items():
            if (score := judgements[index].score) is not None:
                scores[model][f"judge_against_{against}"] = score
        correct = {name: bool(own["exact_match"]) for name, own in scores.items() if "exact_match" in own}
        return row | ({"correct": correct} if correct else {})


def wilson_interval(hits: int, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it is sound for few prompts, and for rates near 0 or 1."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, centre - radius), min(1.0, centre + radius)]

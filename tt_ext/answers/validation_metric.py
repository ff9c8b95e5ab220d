"""`metric_for_best_model`, where it scores answers: the student answers the held-out prompts at each validation."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from tt_ext.answers.answering import Answer, Answerer, tokenizer_and_ids
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.metrics import (
    Metric,
    MetricFunction,
    built_in_metrics,
    mean_of,
    resolve_metrics,
    score_answers,
)
from tt_ext.answers.questions import Question, held_out_questions, origins_in_training
from tt_ext.config import blocks, components
from tt_ext.config.loading import is_function_name
from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.generation.local import local_generator
from tt_ext.runtime.console import progress
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.training.best_metric import LOSS_TERM, metric_name
from tt_ext.training.run import Run

_KEY = "metric_for_best_model"
_ONLY_IN_EVALUATION = {
    "kl": "Use kd_loss, which by default is that KL.",
    "judge": "Name a function of your own that asks the judge.",
}
_NEED_A_PATTERN = ("exact_match", "teacher_match")
# These apply where the reference or the teacher's answer is of that kind.
_REFERENCE_OR_TEACHER = ("json_valid", "tool_call_valid")


def validation_metric(config: Config, functions: Mapping[str, MetricFunction]) -> "ValidationMetric | None":
    """None if the run has no metric, or a loss term. `functions` are those of `take_functions`."""
    if (name := metric_name(config)) is None or LOSS_TERM.fullmatch(name):
        return None
    if name in _ONLY_IN_EVALUATION:
        raise UserError(f"{_KEY} is {name}, which only evaluation computes. {_ONLY_IN_EVALUATION[name]}")
    pattern = AnswerPattern(config.answer_pattern) if config.answer_pattern else None
    if name in _NEED_A_PATTERN and pattern is None:
        raise UserError(
            f"{_KEY} is {name}, which needs answer_pattern, to find the final answer in each text."
        )
    if name not in (metric.name for metric in built_in_metrics(pattern)):
        # It may be the bare name of a function in `evaluate.metrics`.
        named = (x for x in config.evaluate.metrics if x == f"<function {name}>" or x.endswith(f".{name}"))
        name = next(named, name)
    if is_function_name(name) and name not in functions:
        raise UserError(
            f"{_KEY} is {name}, which the run got from Python. Pass that function to tt_ext.api.distill again, "
            "or name it by its dotted path."
        )
    function = functions.get(name) or (components.at_path(_KEY, name) if "." in name else None)
    (metric,) = resolve_metrics([function or name], pattern, _KEY)
    if metric.compares_with_teacher:
        if not config.has_teacher:
            raise UserError(f"{_KEY} is {name}, but teacher is null. Use a metric such as chrf_reference.")
        for teacher in (one for one in blocks.teacher_configs(config).values() if one.cache):
            raise UserError(
                f"{_KEY} is {name}, but a cache cannot answer prompts. Set {teacher.key('cache')}=null, or use a "
                "metric such as chrf_reference."
            )
    takes_teacher = function is not None and "teacher_completion" in _parameters(function)
    return ValidationMetric(metric, blocks.answers_config(config), takes_teacher)


def _parameters(function: MetricFunction) -> Mapping[str, Any]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # of native code
        return {}


class _Interrupted(Exception):
    """Some rank has a signal to stop."""


class ValidationMetric:
    """Implements `AnswerMetric`."""

    def __init__(self, metric: Metric, config: blocks.AnswersConfig, takes_teacher: bool) -> None:
        self._metric, self._config, self._takes_teacher = metric, config, takes_teacher
        # A user's function must not replace a loss term in the log.
        self.name = metric.name + "_metric" * bool(LOSS_TERM.fullmatch(metric.name))
        self.greater_is_better = metric.greater_is_better
        self.settings: dict[str, Any] = {"max_new_tokens": config.generate.max_new_tokens}
        self.settings |= {"answer_pattern": config.answer_pattern} if metric.name in _NEED_A_PATTERN else {}
        self._questions: list[Question] | None = None
        self._teacher_answers: list[Answer] | None = None

    def score(self, run: Run, mode: ExecutionMode, is_signalled: Callable[[], bool]) -> float | None:
        generate = self._config.generate
        try:
            if (questions := self._questions) is None:
                questions = self._held_out(run)
                if self._wants_teacher(run, questions):
                    self._teacher_answers = self._of_teachers(run, mode, questions, is_signalled)
                self._questions = questions
            student = Answerer(
                local_generator(run.student, run.world, mode, generate.batch_size),
                run.tokenizer,
                run.teachers.shared_ids(),
                run.student.spec.max_positions,
                generate.max_new_tokens,
            )
            prompts = [each.tokens for each in questions]
            answers = _answers(run, "student", student, questions, prompts, is_signalled)
        except _Interrupted:
            return None
        with run.world.watchdog.paused():
            return run.world.on_main(lambda: self._mean(questions, answers))

    def _mean(self, questions: Sequence[Question], answers: Sequence[Answer]) -> float | None:
        scores = score_answers([self._metric], questions, answers, self._teacher_answers)
        return mean_of(scores[self._metric.name]) if scores else None

    def _held_out(self, run: Run) -> list[Question]:
        assert run.data.held_out is not None
        questions = held_out_questions(run.data.held_out, self._config, run.tokenizer, run.world)
        with run.world.watchdog.paused():
            trained = set(run.world.on_main(lambda: origins_in_training(questions, run.data.train.corpus)))
        if len(trained) == len(questions):
            logger.warning(
                f"every held-out prompt is in the training data, so {self.name} shows only what the student recalls."
            )
        else:
            questions = [each for each in questions if each.origin not in trained]
        logger.info(
            f"Each validation scores {self.name} on the student's answers to {len(questions):,} prompts."
        )
        return questions

    def _wants_teacher(self, run: Run, questions: Sequence[Question]) -> bool:
        metric = self._metric
        is_optional = self._takes_teacher or (
            metric.name in _REFERENCE_OR_TEACHER
            and not score_answers([metric], questions, [Answer("", "", 0, True)] * len(questions))
        )
        if not (metric.compares_with_teacher or is_optional):
            return False
        reasons = (teacher.backend.why_no_answers() for teacher in run.teachers.values())
        with run.world.watchdog.paused():
            reason = run.world.on_main(lambda: next(filter(None, reasons), None))
        if reason and metric.compares_with_teacher:
            raise UserError(f"{_KEY} is {metric.name}, which needs the teacher's answers, but {reason}")
        if reason and run.teachers.exist:
            logger.warning(f"{metric.name} goes without the teacher's answers: {reason}")
        return not reason

    def _of_teachers(
        self, run: Run, mode: ExecutionMode, questions: Sequence[Question], is_signalled: Callable[[], bool]
    ) -> list[Answer]:
        generate, by_teacher = self._config.generate, {}
        for name, teacher in run.teachers.items():
            if not (asked := [each for each in questions if each.teacher_id == name]):
                continue
            answerer = Answerer(
                teacher.backend.generator(run.world, mode, generate.batch_size),
                *tokenizer_and_ids(teacher, run.tokenizer),
                teacher.profile.max_positions,
                generate.max_new_tokens,
            )
            prompts = [each.teacher_tokens for each in asked]
            by_teacher[name] = iter(
                _answers(run, teacher.config.role, answerer, asked, prompts, is_signalled)
            )
        return [next(by_teacher[each.teacher_id]) for each in questions]


def _answers(
    run: Run,
    role: str,
    answerer: Answerer,
    questions: Sequence[Question],
    prompts: Sequence[np.ndarray],
    is_signalled: Callable[[], bool],
) -> list[Answer]:
    """The ranks divide the questions. All get every answer, or the same exception, so that they can still save."""
    world, own, failure = run.world, dict[int, Answer](), None
    part = slice(world.rank, None, world.size)
    stream: Any = answerer.answer(questions[part], prompts[part])
    bar = progress(f"Answering: {role}", total=len(questions[part]), unit=" answers", leave=False, delay=2)
    try:
        with bar, closing(stream):
            for index, answer in stream:
                own[index] = answer
                world.watchdog.progress("answering")
                bar.update()
                if is_signalled():
                    break
    except UserError as error:
        failure = str(error)
    by_rank, failures, signals = zip(*world.gather((own, failure, is_signalled())), strict=True)
    if any(signals):
        raise _Interrupted
    if failure := next(filter(None, failures), None):
        raise UserError(failure)
    return [by_rank[index % world.size][index // world.size] for index in range(len(questions))]

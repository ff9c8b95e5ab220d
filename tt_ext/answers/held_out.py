"""The held-out prompts with their reference answers, and each model's greedy answers to them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tt_ext.answers.answering import Answer, new_tokens_limit
from tt_ext.answers.generate import real_token_ids
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.questions import Question
from tt_ext.answers.responses import ResponseParser
from tt_ext.answers.trained_run import Evaluation
from tt_ext.data.samples import Tokenizer
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.generation.local import local_generator
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.console import progress

_Z = statistics.NormalDist().inv_cdf(0.975)


def generate_answers(
    run: Evaluation, students: Mapping[str, CausalLM], questions: Sequence[Question]
) -> dict[str, list[Answer]]:
    """By name, the teacher last if it can generate. The ranks divide the prompts, and all get every answer."""
    batch_size, answers = run.config.generate.batch_size, {}
    ids = run.teachers.shared_ids()
    for name, model in students.items():
        generator, prompts = (
            local_generator(model, run.world, run.mode, batch_size),
            [x.tokens for x in questions],
        )
        answers[name] = _answers(run, name, generator, run.tokenizer, ids, model.spec.max_positions, prompts)
    if why_no_answers(run):
        return answers
    by_teacher = {}
    for name, teacher in run.teachers.items():
        own = teacher.own_tokenizer()  # The student may lack even its stop token.
        by_teacher[name] = iter(
            _answers(
                run,
                teacher.config.role,
                teacher.backend.generator(run.world, run.mode, batch_size),
                own or run.tokenizer,
                real_token_ids(own, teacher) if own else teacher.vocab.shared_ids(),
                teacher.profile.max_positions,
                [each.teacher_tokens for each in questions if each.teacher_id == name],
            )
        )
    return answers | {"teacher": [next(by_teacher[each.teacher_id]) for each in questions]}


def why_no_answers(run: Evaluation) -> str | None:
    return next(filter(None, (one.backend.why_no_answers() for one in run.teachers.values())), None)


def _answers(
    run: Evaluation,
    name: str,
    generator: Generator,
    tokenizer: Tokenizer,
    allowed_ids: Sequence[int],
    max_positions: int | None,
    prompts: Sequence[np.ndarray],
) -> list[Answer]:
    world, count = run.world, len(prompts)
    prompts = prompts[world.rank :: world.size]
    max_new_tokens = run.config.generate.max_new_tokens
    requests = (Request(each, new_tokens_limit(max_new_tokens, len(each), max_positions)) for each in prompts)
    params = SamplingParams(temperature=0, stop_ids=stop_ids_of(tokenizer), allowed_ids=allowed_ids)
    parser, own = ResponseParser(tokenizer), {}
    with progress(f"Answering: {name}", total=len(prompts), unit=" answers") as bar:
        for index, completion in generator.generate(requests, params):
            tokens, stopped = completion.tokens, completion.stopped
            content = parser.parse(prompts[index].tolist(), completion).message["content"]
            own[index] = Answer(tokenizer.decode(tokens), content, len(tokens), stopped)
            world.watchdog.progress("answering")
            bar.update()
    by_rank = world.gather(own)
    return [by_rank[index % world.size][index // world.size] for index in range(count)]


def score_answers(
    answers: Mapping[str, Sequence[Answer]], questions: Sequence[Question], pattern: AnswerPattern | None
) -> dict[str, dict[str, Any]]:
    """By name. Exact match is over the prompts whose reference the pattern finds an answer in."""
    scores: dict[str, dict[str, Any]] = {}
    for name, given in answers.items():
        scores[name] = {
            "stop_rate": statistics.fmean(answer.stopped for answer in given),
            "length": statistics.fmean(answer.length for answer in given),
        }
        if pattern is None:
            continue
        standards = {"exact_match": [question.reference for question in questions]}
        if "teacher" in answers and name != "teacher":
            standards["teacher_match"] = [answer.content for answer in answers["teacher"]]
        for key, expected in standards.items():
            hits = [
                pattern.matches(answer.content, text)
                for answer, text in zip(given, expected, strict=True)
                if pattern.extract(text) is not None
            ]
            if hits:
                interval = wilson_interval(sum(hits), len(hits))
                scores[name][key] = {"rate": statistics.fmean(hits), "interval": interval, "of": len(hits)}
    return scores


def wilson_interval(hits: int, count: int) -> list[float]:
    """95%. Unlike the normal approximation, it is sound for few prompts, and for rates near 0 or 1."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, centre - radius), min(1.0, centre + radius)]


def samples(
    run: Evaluation,
    answers: Mapping[str, Sequence[Answer]],
    questions: Sequence[Question],
    pattern: AnswerPattern | None,
) -> list[dict[str, Any]]:
    """For each prompt: its text, its reference, each model's answer, and which of them are right."""
    rows = []
    for index, question in enumerate(questions):
        row: dict[str, Any] = {"prompt": run.tokenizer.decode(question.tokens.tolist())}
        row |= {"reference": question.reference} | {
            name: given[index].text for name, given in answers.items()
        }
        if pattern is not None and pattern.extract(question.reference) is not None:
            row["correct"] = {
                name: pattern.matches(given[index].content, question.reference)
                for name, given in answers.items()
            }
        rows.append(row)
    return rows

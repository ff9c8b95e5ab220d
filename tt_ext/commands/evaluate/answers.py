"""Each model's greedy answers to the held-out prompts, and their scores."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tt_ext.commands.evaluate.questions import Question
from tt_ext.commands.generate.command import new_tokens_limit, real_token_ids
from tt_ext.commands.generate.matching import AnswerPattern
from tt_ext.commands.generate.responses import ResponseParser
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.generation.interface import Generator, Request, SamplingParams, stop_ids_of
from tt_ext.generation.local import local_generator
from tt_ext.generation.served import teacher_generator
from tt_ext.models.interface import CausalLM
from tt_ext.teacher.alignment.views import tokenizer_of
from tt_ext.training.setup import Run
from tt_ext.utils.console import progress

_Z = statistics.NormalDist().inv_cdf(0.975)


class Answer(NamedTuple):
    text: str  # all that the model wrote
    content: str  # without its reasoning
    length: int  # in its own tokens, with the stop token
    stopped: bool


def generate_answers(
    run: Run, students: Mapping[str, CausalLM], questions: Sequence[Question]
) -> dict[str, list[Answer]]:
    """By name, the teacher last if it can generate. The ranks divide the prompts, and all get every answer."""
    batch_size = run.config.generate.batch_size
    answers = {}
    for name, model in students.items():
        generator = local_generator(model, run.world, run.mode, batch_size)
        answers[name] = _answers(run, name, generator, model.spec.max_positions, questions)
    if of_teacher := teacher_generator(run.teacher, run.world, run.mode, batch_size):
        answers["teacher"] = _answers(
            run, "teacher", of_teacher, run.teacher.profile.max_positions, questions
        )
    return answers


def _answers(
    run: Run, name: str, generator: Generator, max_positions: int | None, questions: Sequence[Question]
) -> list[Answer]:
    world, tokenizer, allowed_ids = run.world, run.tokenizer, run.vocab.shared_ids()
    if name == "teacher":
        tokenizer = tokenizer_of(run.teacher, tokenizer)
        if tokenizer is not run.tokenizer:  # The student may lack even its stop token.
            assert isinstance(tokenizer, HFTokenizer)
            allowed_ids = real_token_ids(tokenizer, run.teacher)
    prompts = [each.teacher_tokens if name == "teacher" else each.tokens for each in questions]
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
    return [by_rank[index % world.size][index // world.size] for index in range(len(questions))]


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
    run: Run,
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

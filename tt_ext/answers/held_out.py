"""The held-out prompts with their reference answers, and each model's greedy answers to them."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tt_ext.answers.generate import new_tokens_limit, real_token_ids
from tt_ext.answers.matching import AnswerPattern
from tt_ext.answers.prompts import auto_datasets, reference_of
from tt_ext.answers.responses import ResponseParser
from tt_ext.answers.trained_run import Evaluation
from tt_ext.data.chat import layouts
from tt_ext.data.corpus import Corpus
from tt_ext.data.dataset import auto_dataset
from tt_ext.data.io.readers import Note
from tt_ext.data.io.sources import VALIDATION_SPLITS
from tt_ext.data.samples import Chat, Document, Tokenizer, answer_spans
from tt_ext.generation.interface import Completion, Generator, Request, SamplingParams, stop_ids_of
from tt_ext.generation.local import local_generator
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.console import progress


@dataclass(frozen=True)
class Question:
    origin: str
    teacher_id: str
    tokens: np.ndarray  # the generation prompt, whatever answer the row has
    teacher_tokens: np.ndarray  # from the teacher's view, if the document has one
    reference: str | None  # without its reasoning
    is_text: bool = False  # Plain text has no prompt, so its first half stands in for one.
    is_truncated: bool = False  # `max_seq_len` has cut off its answer, and the row could not supply it.


def held_out_questions(run: Evaluation, corpus: Corpus) -> list[Question]:
    """A chat is asked its last question."""
    starts = np.flatnonzero(corpus.row_starts()).tolist()
    parser, stop_ids = ResponseParser(run.tokenizer), stop_ids_of(run.tokenizer)
    questions = []
    for first, end in zip(starts, [*starts[1:], len(corpus)], strict=True):
        documents = [corpus[index] for index in range(first, end)]
        doc = documents[0]
        if not doc.is_prompt and len(doc.prompt) <= 1:
            questions.append(
                Question(
                    doc.origin, doc.teacher_id, _first_half(doc), _first_half(doc.for_teacher), None, True
                )
            )
            continue
        # A piece of a split answer has at most a start token and one more token in front of it.
        doc = next((each for each in reversed(documents) if len(each.prompt) > 2), doc)
        reference, is_truncated = None, False
        if doc.supervised[1:].all():  # With `train_on_input`, the tokens do not show where the answer is.
            is_truncated = len(doc.tokens) == run.tokenizer.max_seq_len
        elif not doc.is_prompt:
            context, answer = _at_last_answer(doc)
            if not (is_truncated := answer[-1] not in stop_ids):
                reference = parser.parse(context.tolist(), Completion(answer, True)).message["content"]
        questions.append(
            Question(
                doc.origin, doc.teacher_id, doc.prompt, doc.for_teacher.prompt, reference, False, is_truncated
            )
        )
    # Tokens hold neither a prompt's reference column nor the end of a long answer.
    wanted = {each.origin: each for each in questions if each.reference is None and not each.is_text}
    with run.world.watchdog.paused():
        found = run.world.on_main(lambda: _references_in_rows(run, wanted))
    return [
        dataclasses.replace(each, reference=found[each.origin], is_truncated=False)
        if each.origin in found
        else each
        for each in questions
    ]


def origins_in_training(questions: Sequence[Question], train: Corpus) -> list[str]:
    """Of the questions that training asks too. Its answers may differ, so equal rows would not show them."""
    asked = {each.tokens.tobytes() for each in questions if not each.is_text}
    trained: set[bytes] = set()
    for doc in (train[index] for index in range(len(train) if asked else 0)):
        prompts = [doc.prompt, *(doc.tokens[: span.start] for span in answer_spans(doc))]
        trained |= asked & {prompt.tobytes() for prompt in prompts}
    return [each.origin for each in questions if each.tokens.tobytes() in trained]


def _at_last_answer(doc: Document) -> tuple[np.ndarray, list[int]]:
    start = answer_spans(doc)[-1].start
    return doc.tokens[:start], doc.tokens[start:][doc.supervised[start:]].tolist()


def _first_half(doc: Document) -> np.ndarray:
    """A teacher's view keeps all of the `teacher_prompt` in front of the text."""
    start = int(doc.supervised.argmax())
    return doc.tokens[: start + max(0, (len(doc.tokens) - start - 1) // 2)]


def _references_in_rows(run: Evaluation, origins: Mapping[str, Question]) -> dict[str, str]:
    val_data = run.config.val_data
    if not origins:
        return {}
    datasets = auto_datasets(run.config, run.tokenizer)
    if isinstance(val_data, str):  # It is read with the options of the first training set.
        base = datasets[0] or auto_dataset(run.tokenizer, "")
        datasets = [dataclasses.replace(base, source=val_data, split=None)]
    references = {}
    for dataset in (each for each in datasets if each is not None):
        spec = dataset.spec(VALIDATION_SPLITS) if isinstance(val_data, str) else dataset.spec()
        for part in spec.parts:
            for number, value in part.rows():
                origin = f"{part.name}, row {number}"
                if origin in origins and not isinstance(value, Note):
                    parsed = layouts.parse(value, dataset.columns)
                    # A truncated chat may be asked an earlier question than the one that ends its row.
                    is_last = not origins[origin].is_truncated or _has_one_answer(parsed.sample)
                    if is_last and (reference := reference_of(parsed)) is not None:
                        references[origin] = reference
    return references


def _has_one_answer(sample: object) -> bool:
    return isinstance(sample, Chat) and sample.trained[-1] and not any(sample.trained[:-1])


_Z = statistics.NormalDist().inv_cdf(0.975)


class Answer(NamedTuple):
    text: str  # all that the model wrote
    content: str  # without its reasoning
    length: int  # in its own tokens, with the stop token
    stopped: bool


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

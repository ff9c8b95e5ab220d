"""The held-out prompts, one for each row, with their reference answers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tt_ext.commands.generate.prompts import auto_datasets, reference_of
from tt_ext.commands.generate.responses import ResponseParser
from tt_ext.data.chat import layouts
from tt_ext.data.corpus import Corpus
from tt_ext.data.dataset import auto_dataset
from tt_ext.data.io.readers import Note
from tt_ext.data.io.sources import VALIDATION_SPLITS
from tt_ext.data.samples import Chat, Document, answer_spans
from tt_ext.generation.interface import Completion, stop_ids_of
from tt_ext.training.setup import Run


@dataclass(frozen=True)
class Question:
    origin: str
    tokens: np.ndarray  # the generation prompt, whatever answer the row has
    teacher_tokens: np.ndarray  # from the teacher's view, if the document has one
    reference: str | None  # without its reasoning
    is_text: bool = False  # Plain text has no prompt, so its first half stands in for one.
    is_truncated: bool = False  # `max_seq_len` has cut off its answer, and the row could not supply it.


def held_out_questions(run: Run, corpus: Corpus) -> list[Question]:
    """A chat is asked its last question."""
    starts = np.flatnonzero(corpus.row_starts()).tolist()
    parser, stop_ids = ResponseParser(run.tokenizer), stop_ids_of(run.tokenizer)
    questions = []
    for first, end in zip(starts, [*starts[1:], len(corpus)], strict=True):
        documents = [corpus[index] for index in range(first, end)]
        doc = documents[0]
        if not doc.is_prompt and len(doc.prompt) <= 1:
            questions.append(Question(doc.origin, _first_half(doc), _first_half(doc.for_teacher), None, True))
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
            Question(doc.origin, doc.prompt, doc.for_teacher.prompt, reference, False, is_truncated)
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


def _references_in_rows(run: Run, origins: Mapping[str, Question]) -> dict[str, str]:
    val_data = run.config.val_data
    if not origins:
        return {}
    datasets = auto_datasets(run.config, run.tokenizer)
    if isinstance(val_data, str):  # It is read with the options of the first training set.
        base = datasets[0] or auto_dataset(run.tokenizer, "")
        datasets = [dataclasses.replace(base, source=val_data, split=None)]
    references = {}
    for dataset in (each for each in datasets if each is not None):
        job = dataset.job(VALIDATION_SPLITS) if isinstance(val_data, str) else dataset.job()
        for part in job.parts:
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

"""The held-out prompts, one for each row, with their reference answers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tt_ext.answers.prompts import auto_datasets, reference_of
from tt_ext.answers.responses import ResponseParser
from tt_ext.config.blocks import AnswersConfig
from tt_ext.data.chat import layouts
from tt_ext.data.corpus import Corpus
from tt_ext.data.dataset import validation_dataset
from tt_ext.data.io.readers import Note
from tt_ext.data.io.sources import TRAINING_SPLITS, VALIDATION_SPLITS
from tt_ext.data.samples import Chat, Document, Tokenizer, answer_spans
from tt_ext.generation.interface import Completion, stop_ids_of
from tt_ext.runtime.world import World


@dataclass(frozen=True)
class Question:
    origin: str
    teacher_id: str
    tokens: np.ndarray  # the student's generation prompt, whatever answer the row has
    teacher_tokens: np.ndarray  # from the teacher's view, if the document has one
    text: str  # `tokens`, decoded
    plain_text: str = ""  # for plain text, the same without a start token
    reference: str | None = None  # without its reasoning
    reference_calls: Sequence[dict[str, Any]] = ()  # the reference's `tool_calls`
    is_text: bool = False  # Plain text has no prompt, so its first half stands in for one.
    is_truncated: bool = False  # `max_seq_len` has cut off its answer, and the row could not supply it.
    # The rest is known only for data that `auto_dataset` reads, since other components give only tokens.
    chat: Chat | None = None  # the messages that are answered, with any tools. None for plain text too.
    teacher_prompt: str | None = None  # the row's own
    row: Mapping[str, Any] = field(default_factory=dict)  # as its source holds it

    @property
    def messages(self) -> list[dict[str, Any]]:
        return (
            self.chat.messages if self.chat else [{"role": "user", "content": self.plain_text or self.text}]
        )


def held_out_questions(
    corpus: Corpus, config: AnswersConfig, tokenizer: Tokenizer, world: World
) -> list[Question]:
    """A chat is asked its last question. Every rank calls it, and gets them all."""
    starts = np.flatnonzero(corpus.row_starts()).tolist()
    rows = [
        [corpus[n] for n in range(*span)] for span in zip(starts, [*starts[1:], len(corpus)], strict=True)
    ]
    with world.watchdog.paused():
        sources = world.on_main(lambda: _source_rows(config, tokenizer, {row[0].origin for row in rows}))
    parser, questions = ResponseParser(tokenizer), []
    for documents in rows:
        question = _from_tokens(documents, tokenizer, parser)
        if source := sources.get(question.origin):
            question = _with_source(question, *source, sum(len(answer_spans(doc)) for doc in documents))
        questions.append(question)
    return questions


def _from_tokens(documents: Sequence[Document], tokenizer: Tokenizer, parser: ResponseParser) -> Question:
    def question(tokens: np.ndarray, teacher_tokens: np.ndarray, **known: Any) -> Question:
        return Question(
            doc.origin, doc.teacher_id, tokens, teacher_tokens, tokenizer.decode(tokens.tolist()), **known
        )

    doc = documents[0]
    if not doc.is_prompt and len(doc.prompt) <= 1:
        start = _first_half(doc)
        rest = tokenizer.decode(
            [n for n in doc.tokens[len(start) :].tolist() if n not in stop_ids_of(tokenizer)]
        )
        return question(
            start,
            _first_half(doc.for_teacher),
            reference=rest,
            is_text=True,
            plain_text=tokenizer.decode(
                [n for n in start.tolist() if n != getattr(tokenizer, "bos_id", None)]
            ),
        )
    # A piece of a split answer has at most a start token and one more token in front of it.
    doc = next((each for each in reversed(documents) if len(each.prompt) > 2), doc)
    asked = question(doc.prompt, doc.for_teacher.prompt)
    if doc.supervised[1:].all():  # With `train_on_input`, the tokens do not show where the answer is.
        return replace(asked, is_truncated=len(doc.tokens) == tokenizer.max_seq_len)
    if doc.is_prompt:
        return asked
    context, answer = _at_last_answer(doc)
    if answer[-1] not in stop_ids_of(tokenizer):
        return replace(asked, is_truncated=True)
    return replace(
        asked, reference=parser.parse(context.tolist(), Completion(answer, True)).message["content"]
    )


def _with_source(
    question: Question, row: Mapping[str, Any], parsed: layouts.Parsed, num_answers: int
) -> Question:
    """Tokens hold neither the row's other columns nor the end of a long answer. `num_answers` are in the tokens."""
    question, chat = replace(question, row=row, teacher_prompt=parsed.teacher_prompt), parsed.sample
    if not isinstance(chat, Chat) or question.is_text:
        return question
    answers = [number for number, is_trained in enumerate(chat.trained) if is_trained]
    if (
        0 < num_answers < len(answers)
        and not chat.is_prompt
        and (question.is_truncated or question.reference)
    ):
        # `max_seq_len` has cut off its last turns, so an earlier question is asked.
        return replace(question, chat=chat.before(answers[num_answers - 1]))
    calls = () if chat.is_prompt else chat.messages[-1].get("tool_calls", ())
    reference = reference_of(parsed) if question.reference is None or calls else question.reference
    is_truncated = question.is_truncated and reference is None
    return replace(
        question,
        chat=chat.before_last_answer(),
        reference=reference,
        reference_calls=calls,
        is_truncated=is_truncated,
    )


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


def _source_rows(
    config: AnswersConfig, tokenizer: Tokenizer, origins: Collection[str]
) -> dict[str, tuple[Mapping[str, Any], layouts.Parsed]]:
    datasets, val_data, found = auto_datasets(config, tokenizer), config.val_data, {}
    splits: Sequence[str] = TRAINING_SPLITS
    if isinstance(val_data, str | dict):
        datasets, splits = [validation_dataset(val_data, datasets[0], tokenizer)], VALIDATION_SPLITS
    for dataset in (each for each in datasets if each is not None):
        for part in dataset.spec(splits).parts:
            for number, value in part.rows():
                if (origin := f"{part.name}, row {number}") in origins and not isinstance(value, Note):
                    found[origin] = layouts.plain_row(value), layouts.parse(value, dataset.columns)
    return found

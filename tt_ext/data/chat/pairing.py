"""Pairs the student's documents with the teacher's, answer by answer, and cuts both to fit their models.

A teacher with the same vocabulary reads the prompt in its own template, and then the student's tokens of the
answer, so that both models are scored on the same tokens. Only the token that ends the turn is each model's own.

A "run" is the consecutive supervised tokens of one answer. A "boundary" is a pair of token indices, one for each
model, before which both have read the same part of their answers.
"""

import difflib
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import tokenizers
from tokenizers.decoders import DecodeStream

from tt_ext.data.chat import reasoning
from tt_ext.data.chat.template import PROBE_ANSWER, PROBE_QUESTION
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import (
    BadRow,
    Chat,
    Document,
    Encoded,
    answer_spans,
    check_split,
    common_prefix_length,
    document,
)

_TAG_TOKENS = 16  # the most that white space and a reasoning tag take at the start of an answer
_PROBE_CHAT = Chat([PROBE_QUESTION, PROBE_ANSWER], [False, True])
_TEXT_START = 256  # tokens in which two encodings of a text must have a boundary in common
_MIN_MATCH = 8  # characters. Two unrelated texts have shorter stretches in common by chance.
_MATCHED_AT_ONCE = 2**16  # characters, since difflib's time grows with the square of the length
_WORD = re.compile(r"[A-Za-z0-9]+|[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)


Overlong = Literal["truncate", "split", "drop"]


class TemplatePair:
    def __init__(self, student: HFTokenizer, teacher: HFTokenizer) -> None:
        self.student, self.teacher = student, teacher

    @functools.cached_property
    def stop_ids(self) -> tuple[int, int] | None:
        """The tokens that end the student's turn and the teacher's, if they differ."""
        own, other = self.student.end_of_turn_id, self.teacher.end_of_turn_id
        return None if own is None or other is None or own == other else (own, other)

    @functools.cached_property
    def agree_on_plain_chats(self) -> bool:
        """Many templates differ only in how they write tools."""
        try:
            own, other = (each.encode_chat(_PROBE_CHAT).documents[0] for each in (self.student, self.teacher))
        except BadRow:
            return False
        return np.array_equal(own.tokens, other.tokens)

    def teachers_answer(self, answer: Sequence[int] | np.ndarray) -> np.ndarray:
        tokens = np.array(answer, dtype=np.int32)
        if self.stop_ids and tokens[-1:].tolist() == [self.stop_ids[0]]:
            tokens[-1] = self.stop_ids[1]
        return tokens

    def teachers_context(
        self, context: np.ndarray, teacher_context: np.ndarray, answer: Sequence[int] | np.ndarray
    ) -> np.ndarray:
        """What the teacher reads before the student's `answer`. It is in a reasoning block only if the student is."""
        (own, _), (other, start) = self.student.prefill_in(context), self.teacher.prefill_in(teacher_context)
        own_block, other_block = self._empty_blocks
        if own.is_open:
            prefill = other.text if other.is_open else own.text
        elif self._opens_reasoning(answer):
            prefill = ""
        elif other.is_closed:
            prefill = other.text
        else:
            # A student that was free to reason must learn that the teacher would have.
            prefill = "" if own_block and not own.is_closed else other_block
        if prefill == other.text:
            return teacher_context
        added = np.array(self.teacher.encode(prefill, add_bos=False, add_eos=False), dtype=np.int32)
        return np.concatenate([teacher_context[:start], added])

    def _opens_reasoning(self, answer: Sequence[int] | np.ndarray) -> bool:
        assert self.student.template is not None
        tags = reasoning.tags_of(self.student.template) or reasoning.THINK
        return self.student.decode([int(n) for n in answer[:_TAG_TOKENS]]).lstrip().startswith(tags.start)

    @functools.cached_property
    def _empty_blocks(self) -> tuple[str, str]:
        return _empty_block(self.student), _empty_block(self.teacher)


def _empty_block(tokenizer: HFTokenizer) -> str:
    """The reasoning block that the template writes before an answer with no reasoning, if it writes one."""
    assert tokenizer.template is not None
    try:
        (prompt,) = tokenizer.encode_prompt(_PROBE_CHAT.before_last_answer()).documents
        (doc,) = tokenizer.encode_chat(_PROBE_CHAT).documents
    except BadRow:
        return ""
    turn = doc.tokens[tokenizer.prefill_in(prompt.tokens)[1] :]
    return reasoning.empty_block(tokenizer.template, tokenizer.decode(turn.tolist()))


class Match(NamedTuple):
    student_start: int
    teacher_start: int
    length: int


class _AnswerSpan(NamedTuple):
    document: int
    span: slice


class _Pair(NamedTuple):
    own: _AnswerSpan  # the student's
    other: _AnswerSpan
    is_alike: bool


@dataclass(frozen=True)
class Pairing:
    # The student's and the teacher's, or None if both models have the same vocabulary.
    backends: tuple[tokenizers.Tokenizer, tokenizers.Tokenizer] | None = None
    max_positions: int | None = None  # the teacher's
    templates: TemplatePair | None = None  # if the vocabulary is the same, and the template is not

    def pair_chat(self, student: Encoded, teacher: Encoded) -> tuple[list[Document], int]:
        """The student's documents with their views, and the number of answers that have no counterpart.

        Answers share a document only if they do in both renderings, so either template can split the chat.
        """
        teacher_runs = _runs_by_message(teacher)
        pairs = [
            _Pair(run, other, self._is_written_alike(_tokens(student, run), _tokens(teacher, other)))
            for message, run in _runs_by_message(student).items()
            if (other := teacher_runs.get(message)) is not None
        ]
        pairs = [pair for pair in pairs if pair.is_alike or self.templates]
        # An answer that the teacher's template writes differently needs a document of its own.
        groups = [
            list(group)
            for _, group in itertools.groupby(
                pairs, lambda pair: (pair.own.document, pair.other.document) if pair.is_alike else pair.own
            )
        ]
        check_split(len(groups), sum(group[-1].own.span.stop for group in groups[:-1]))
        documents = []
        for group in groups:
            doc = _with_only(student, [pair.own for pair in group])
            view = _with_only(teacher, [pair.other for pair in group])
            documents.append(
                self.with_view(doc, view if group[0].is_alike else self._with_answer_of(doc, view))
            )
        return documents, sum(len(answer_spans(doc)) for doc in student.documents) - len(pairs)

    def with_view(self, doc: Document, view: Document) -> Document:
        """Two templates often render a chat alike, and then one batch serves both models."""
        if self.templates and all(
            np.array_equal(getattr(doc, name), getattr(view, name))
            for name in ("tokens", "supervised", "prompt")
        ):
            return doc
        return doc._replace(teacher_view=view)

    def _is_written_alike(self, answer: np.ndarray, teachers_answer: np.ndarray) -> bool:
        """Whether the loss can compare the two. Across tokenizers, it aligns them itself."""
        expected = self.templates.teachers_answer(answer) if self.templates else answer
        return self.backends is not None or np.array_equal(expected, teachers_answer)

    def _with_answer_of(self, doc: Document, view: Document) -> Document:
        """The view, with the student's tokens in place of its own one answer."""
        assert self.templates is not None
        (own,), (other,) = answer_spans(doc), answer_spans(view)
        answer = doc.tokens[own]
        context = self.templates.teachers_context(doc.tokens[: own.start], view.tokens[: other.start], answer)
        tokens = np.concatenate([context, self.templates.teachers_answer(answer)])
        prompts = {len(context): lambda: view.prompt}
        return document(tokens, np.arange(len(tokens)) >= len(context))._replace(prompts=prompts)

    def pair_text(self, doc: Document, view: Document, text_starts: tuple[int, int]) -> Document | None:
        """Supervises both from their first common boundary. `text_starts` are the tokens before the text in each.

        A document's first token is never supervised, so a model with no BOS does not predict the text's start.
        """
        if self.backends is None:
            return doc._replace(teacher_view=view)
        read = []  # for each model: from the text so far to the index of the next token
        for backend, each, start in zip(self.backends, (doc, view), text_starts, strict=True):
            text, counts = _decode(backend, each.tokens[start : start + _TEXT_START])
            indices = {text[:end].lstrip(): start + count for end, count in reversed(counts.items())}
            read.append(
                {key: index for key, index in indices.items() if each.supervised[index : index + 1].any()}
            )
        if not (common := read[0].keys() & read[1].keys()):
            return None
        first, teacher_first = (indices[min(common, key=len)] for indices in read)
        view = _window(view, 0, teacher_first, len(view.tokens))
        return _window(doc, 0, first, len(doc.tokens))._replace(teacher_view=view)

    def has_room_for_answer(self, prompt: Document) -> bool:
        return self.max_positions is None or len(prompt.for_teacher.tokens) < self.max_positions

    def cut(
        self, whole: Document, max_seq_len: int | None, rule: Overlong, prefix: Sequence[int]
    ) -> tuple[list[Document], bool]:
        """Truncates or splits it to fit both models. Also returns whether the teacher's context shortened it.

        The views of later pieces begin with `prefix` again, so that the teacher never loses its prompt.
        """
        spans = _spans(whole, max_seq_len, rule)
        view, limit = whole.for_teacher, self.max_positions or len(whole.for_teacher.tokens)
        if len(whole.tokens) <= spans[0].stop and len(view.tokens) <= limit:
            return [whole], False
        if whole.teacher_view is None:
            is_shortened = any(whole.supervised[span][limit:].any() for span in spans)
            spans = _spans(whole, min(limit, max_seq_len or limit), rule)
            return [whole.window(span.start, span.stop) for span in spans], is_shortened

        indices, teacher_indices = np.array(list(self._boundaries(whole))).T
        head = view.tokens[: common_prefix_length(view.tokens, prefix)]
        pieces, is_shortened, waiting = [], False, spans[::-1]
        while waiting:
            span = waiting.pop()
            first, last = np.searchsorted(indices, [span.start, span.stop], side="right") - [0, 1]
            if first >= last:
                continue
            start = teacher_indices[first] - 1 if span.start >= indices[0] else 0
            repeated = head[:start]
            fitting = np.searchsorted(teacher_indices, start + limit - len(repeated), side="right") - 1
            if fitting < last:
                is_shortened |= bool(whole.supervised[indices[max(first, fitting)] : indices[last]].any())
                last = fitting
                if rule == "split" and first < last:
                    waiting.append(slice(indices[last] - 1, span.stop))
            if first >= last:
                continue
            seen = _window(view, start, teacher_indices[first], teacher_indices[last], repeated)
            pieces.append(
                _window(whole, span.start, indices[first], indices[last])._replace(teacher_view=seen)
            )
        return pieces, is_shortened

    def _boundaries(self, doc: Document) -> Iterator[tuple[int, int]]:
        """In increasing order, with the start and the end of each run."""
        view = doc.for_teacher
        for run, other in zip(answer_spans(doc), answer_spans(view), strict=True):
            yield run.start, other.start
            if self.backends is None:
                inside: Iterator[tuple[int, int]] = ((n, n) for n in range(run.stop - run.start))
            else:
                # Each run's last token is its model's own stop token, which is no part of the text.
                inside = _common_boundaries(self.backends, doc.tokens[run][:-1], view.tokens[other][:-1])
            yield from ((run.start + i, other.start + j) for i, j in inside if i and j)
            yield run.stop, other.stop


def _runs_by_message(encoded: Encoded) -> dict[int, _AnswerSpan]:
    found: dict[int, _AnswerSpan] = {}
    for number, doc in enumerate(encoded.documents):
        spans = answer_spans(doc)
        # A torchtune tokenizer names no messages. It serves both models, so its runs are compared token by token.
        messages = encoded.answers[number] if encoded.answers else range(len(spans))
        if len(messages) == len(
            spans
        ):  # Otherwise answers run together, and none can be matched to its message.
            found |= {
                message: _AnswerSpan(number, span) for message, span in zip(messages, spans, strict=True)
            }
    return found


def _tokens(encoded: Encoded, run: _AnswerSpan) -> np.ndarray:
    return encoded.documents[run.document].tokens[run.span]


def _with_only(encoded: Encoded, runs: Sequence[_AnswerSpan]) -> Document:
    """The document that holds `runs`, with nothing else supervised. It ends before any later answer."""
    doc, end = encoded.documents[runs[0].document], runs[-1].span.stop
    supervised = np.zeros_like(doc.supervised)
    for run in runs:
        supervised[run.span] = True
    stop = end if doc.supervised[end:].any() else len(doc.tokens)
    return doc._replace(tokens=doc.tokens[:stop], supervised=supervised[:stop])


def _spans(whole: Document, limit: int | None, rule: Overlong) -> list[slice]:
    if limit and rule == "split" and whole.supervised[limit:].any():
        # The spans overlap by one token, since a document's first token is never a target.
        return [slice(start, start + limit) for start in range(0, len(whole.tokens) - 1, limit - 1)]
    return [slice(0, limit or len(whole.tokens))]


def _window(
    doc: Document, start: int, first_supervised: int, stop: int, head: Sequence[int] | np.ndarray = ()
) -> Document:
    piece = doc.window(start, stop, head)
    piece.supervised[: max(0, first_supervised - start) + len(head)] = False
    return piece


def _decode(backend: tokenizers.Tokenizer, tokens: np.ndarray) -> tuple[str, dict[int, int]]:
    """The text, and for each offset in it at which a token ends, the number of tokens up to there."""
    stream, pieces, length, counts = DecodeStream(skip_special_tokens=False), [], 0, {0: 0}
    for count, token in enumerate(tokens.tolist(), 1):
        if piece := stream.step(backend, token):  # None inside a character
            pieces.append(piece)
            length += len(piece)
            counts[length] = count
    return "".join(pieces), counts


def _common_boundaries(
    backends: Sequence[tokenizers.Tokenizer], tokens: np.ndarray, teacher_tokens: np.ndarray
) -> Iterator[tuple[int, int]]:
    text, counts = _decode(backends[0], tokens)
    teacher_text, teacher_counts = _decode(backends[1], teacher_tokens)
    for start, teacher_start, length in _common_stretches(text, teacher_text):
        for offset in range(1, length + 1):
            if start + offset in counts and teacher_start + offset in teacher_counts:
                yield counts[start + offset], teacher_counts[teacher_start + offset]


def _common_stretches(text: str, other: str) -> Iterator[tuple[int, int, int]]:
    """Templates trim answers, or wrap them in their own syntax. Normalizers also change some text within."""
    # The last occurrence, since reasoning that only one model writes often holds the answer too.
    for core in (text.strip(), other.strip()):
        if core in text and core in other:
            yield text.rindex(core), other.rindex(core), len(core)
            return
    at = other_at = 0
    while at < len(text) and other_at < len(other):
        matches = matching_words(
            text[at : at + _MATCHED_AT_ONCE], other[other_at : other_at + _MATCHED_AT_ONCE]
        )
        yield from ((at + start, other_at + other_start, length) for start, other_start, length in matches)
        start, other_start, length = matches[-1] if matches else (0, 0, _MATCHED_AT_ONCE)
        at, other_at = at + start + length, other_at + other_start + length


def matching_words(student: str, teacher: str) -> list[Match]:
    """The stretches that both texts have, in order. By words, since difflib is slow over a small alphabet."""
    words = _WORD.findall(student), _WORD.findall(teacher)
    student_starts, teacher_starts = ([0, *itertools.accumulate(map(len, side))] for side in words)
    matches = (
        Match(student_starts[i], teacher_starts[j], student_starts[i + size] - student_starts[i])
        for i, j, size in difflib.SequenceMatcher(None, *words).get_matching_blocks()
    )

    def ends_both(match: Match) -> bool:
        """An answer after reasoning may be as short as one digit."""
        return len(student) - match.student_start == len(teacher) - match.teacher_start == match.length > 1

    return [match for match in matches if match.length >= _MIN_MATCH or ends_both(match)]

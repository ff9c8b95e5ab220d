"""Walks both models' tokens of each answer, and lists the terms of the loss. docs/cross_tokenizer.md has the method."""

import bisect
import itertools
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tt_ext.data.chat.pairing import Match, matching_words
from tt_ext.data.samples import Document, answer_spans
from tt_ext.losses.alignment import NEXT_POSITION, NUM_SYMBOLS, POSITION, SPECIAL, Alignment, Vocabularies
from tt_ext.teacher.alignment.vocabularies import STOP_SYMBOL, ByteVocabulary, Prefix, VocabularyPair
from tt_ext.teacher.teacher import teacher_views

_ALL_SYMBOLS, _REST = (1 << NUM_SYMBOLS) - 1, 1 << NUM_SYMBOLS
_MASK_BYTES = NUM_SYMBOLS // 8 + 1
_STEPS_BETWEEN_PAUSES = 16
_NO_PREFIX = Prefix(0, 0, True, 0, 0)
# An answer without the white space and special tokens around it.
_TEXT = re.compile(r"[\x21-\xff](?:.*[\x21-\xff])?", re.DOTALL)


class DocumentTerms(NamedTuple):
    """The arrays are as in `Terms`, with positions counted from the document's start, and masks as packed bits."""

    token_positions: np.ndarray
    dropped: np.ndarray
    byte_states: np.ndarray
    separate: np.ndarray
    # For each supervised token of each model: whether it ends in text that the other has too.
    is_student_aligned: np.ndarray
    is_teacher_aligned: np.ndarray

    @property
    def num_positions(self) -> tuple[int, int]:
        return len(self.is_student_aligned), len(self.is_teacher_aligned)

    @property
    def num_aligned(self) -> int:
        return int(self.is_student_aligned.sum())


class _Answer:
    """One model's tokens of an answer, and a cursor that moves along their bytes."""

    def __init__(self, vocabulary: ByteVocabulary, tokens: list[str], first_position: int) -> None:
        self.vocabulary, self.tokens, self.first_position = vocabulary, tokens, first_position
        self.text = "".join(tokens)
        self.starts = [0, *itertools.accumulate(map(len, tokens))]

    def positions_ending_in(self, start: int, length: int) -> slice:
        first, after = (bisect.bisect_right(self.starts, offset) - 1 for offset in (start, start + length))
        return slice(self.first_position + first, self.first_position + after)

    def move_to(self, offset: int) -> None:
        index = bisect.bisect_right(self.starts, offset) - 1
        depth = offset - self.starts[index]
        self.token, self.position = self.tokens[index], self.first_position + index
        self.is_inside = depth > 0
        # What the token that holds the byte before has covered, which is all of it at a boundary.
        self.covered = self.token[:depth] if depth else self.tokens[index - 1] if index else ""
        self.prefix = self.vocabulary.prefix(self.covered) if self.covered else _NO_PREFIX

    def state(self) -> tuple[int, ...]:
        """A row of `Terms.byte_states`."""
        prefix = self.prefix.first, self.prefix.num_tokens, len(self.covered)
        if self.is_inside:
            return self.position, -1, *prefix
        return self.position - 1 if self.covered else self.position, self.position, *prefix

    def known_symbols(self) -> int:
        """The next symbols whose whole probability this model's logits give."""
        if not self.is_inside or not self.prefix.is_token:
            return _ALL_SYMBOLS
        # The token could have ended here, and we do not have the logits that would follow. But a tokenizer
        # seldom ends a token before a byte that completes another, and it did not before the actual byte.
        return self.prefix.completing_symbols | 1 << ord(self.token[len(self.covered)])


class _TermLists:
    def __init__(self, pair: VocabularyPair, in_background: bool) -> None:
        self.pair, self.in_background = pair, in_background
        self.token_positions: list[tuple[int, int]] = []
        self.dropped: list[int] = []
        self.byte_states: list[tuple[int, ...]] = []
        self.separate: list[int] = []

    def add_match(self, student: _Answer, teacher: _Answer, match: Match) -> None:
        offset, steps = 0, itertools.count(1)
        while offset < match.length:
            if self.in_background and next(steps) % _STEPS_BETWEEN_PAUSES == 0:
                # Gives up the GIL. The training thread can otherwise wait 5 ms for it after a tensor operation.
                time.sleep(0)
            student.move_to(match.student_start + offset)
            teacher.move_to(match.teacher_start + offset)
            if student.is_inside or teacher.is_inside:
                self._add_inside(student, teacher)
                offset += 1
            else:
                offset += self._add_boundary(student, teacher)

    def _add_boundary(self, student: _Answer, teacher: _Answer) -> int:
        """Both models start a token. Returns how many bytes the token term accounts for."""
        after_student, after_teacher = student.prefix.next_symbols, teacher.prefix.next_symbols
        # A model that has just ended `20` and has the token `201` gives `1` no probability now: it gave it before.
        # Such symbols are compared in a next-byte term, which adds up both positions, and not in the token term.
        dropped = after_student ^ after_teacher
        separate = dropped if student.covered == teacher.covered else after_student | after_teacher
        if separate:
            self._add_byte_term(student, teacher, separate | _REST)
        self.token_positions.append((student.position, teacher.position))
        self.dropped.append(dropped)
        if dropped >> min(ord(student.token[0]), SPECIAL) & 1:
            return 1
        return max(1, min(len(self.pair.class_of(answer.token)) for answer in (student, teacher)))

    def _add_inside(self, student: _Answer, teacher: _Answer) -> None:
        separate = student.known_symbols() & teacher.known_symbols()
        if not student.is_inside or student.prefix.is_token:
            self._add_byte_term(student, teacher, separate | _REST)
        elif (separate & student.prefix.next_symbols).bit_count() > 1:
            # The student's token cannot end here, so all that it can learn is which of its tokens to finish.
            self._add_byte_term(student, teacher, separate)

    def _add_byte_term(self, student: _Answer, teacher: _Answer, separate: int) -> None:
        self.byte_states.append(student.state() + teacher.state())
        self.separate.append(separate)


def document_terms(pair: VocabularyPair, doc: Document, in_background: bool = False) -> DocumentTerms:
    """The n-th answer of a document is matched with the n-th of its teacher's view, and with no other text."""
    assert doc.teacher_view is not None or not doc.supervised.any(), f"{doc.origin} has no teacher's view."
    (view,), lists = teacher_views([doc]), _TermLists(pair, in_background)
    is_student_aligned, is_teacher_aligned = (np.zeros(side.supervised.sum(), bool) for side in (doc, view))
    student_position = teacher_position = 0
    for in_student, in_teacher in zip(answer_spans(doc), answer_spans(view), strict=False):
        student = _Answer(pair.student, pair.student.spell(doc.tokens[in_student].tolist()), student_position)
        teacher = _Answer(
            pair.teacher, pair.teacher.spell(view.tokens[in_teacher].tolist()), teacher_position
        )
        for match in find_matches(student.text, teacher.text):
            lists.add_match(student, teacher, match)
            is_student_aligned[student.positions_ending_in(match.student_start, match.length)] = True
            is_teacher_aligned[teacher.positions_ending_in(match.teacher_start, match.length)] = True
        student_position += len(student.tokens)
        teacher_position += len(teacher.tokens)
    return DocumentTerms(
        np.array(lists.token_positions, np.int64).reshape(-1, 2),
        _packed(lists.dropped),
        np.array(lists.byte_states, np.int64).reshape(-1, 2, 5),
        _packed(lists.separate),
        is_student_aligned,
        is_teacher_aligned,
    )


def find_matches(student: str, teacher: str) -> list[Match]:
    """The stretches of symbols that are the same in both, in order."""
    shorter = min(len(student), len(teacher))
    if student[:shorter] == teacher[:shorter]:  # The same, or one is truncated.
        return [Match(0, 0, shorter)]
    if _common_end(student, teacher):  # One has a dummy space, or a header, before the answer.
        return [Match(len(student) - shorter, len(teacher) - shorter, shorter)]

    in_student, in_teacher = _TEXT.search(student), _TEXT.search(teacher)
    if in_student and in_teacher and (length := _common_end(in_student[0], in_teacher[0])):
        # Reasoning that only one model reads often holds the answer too, and difflib would take that copy.
        matches = [Match(in_student.end() - length, in_teacher.end() - length, length)]
    else:
        matches = matching_words(student, teacher)
    if not matches or not student[-1] == teacher[-1] == STOP_SYMBOL:
        return matches
    # The student must learn to stop even if one template writes a space or a tag before its stop token.
    last = matches[-1]
    before_stop = len(student) - last.student_start - 1, len(teacher) - last.teacher_start - 1
    if before_stop == (last.length, last.length):
        return [*matches[:-1], last._replace(length=last.length + 1)]
    return (
        matches
        if last.length > min(before_stop)
        else [*matches, Match(len(student) - 1, len(teacher) - 1, 1)]
    )


def _common_end(text: str, other: str) -> int:
    """The shorter one's length if the longer ends with it, and otherwise 0."""
    return min(len(text), len(other)) if text.endswith(other) or other.endswith(text) else 0


def _packed(masks: list[int]) -> np.ndarray:
    data = b"".join(mask.to_bytes(_MASK_BYTES, "little") for mask in masks)
    return np.frombuffer(data, np.uint8).reshape(-1, _MASK_BYTES)


def batch_alignment(vocabularies: Vocabularies, documents: Sequence[DocumentTerms]) -> Alignment:
    """Joins the documents' terms, on the host."""
    token_positions, byte_states = [np.zeros((0, 2), np.int64)], [np.zeros((0, 2, 5), np.int64)]
    first_positions = np.zeros(2, np.int64)
    for terms in documents:
        token_positions.append(terms.token_positions + first_positions)
        states = terms.byte_states.copy()
        states[:, :, POSITION] += first_positions
        states[:, :, NEXT_POSITION] += first_positions * (states[:, :, NEXT_POSITION] >= 0)
        byte_states.append(states)
        first_positions += terms.num_positions

    def unpacked(masks: list[np.ndarray], width: int) -> np.ndarray:
        packed = np.concatenate([_packed([]), *masks])
        return np.unpackbits(packed, axis=1, count=width, bitorder="little").view(bool)

    return Alignment.of(
        vocabularies,
        int(first_positions[0]),
        np.concatenate(token_positions),
        unpacked([terms.dropped for terms in documents], NUM_SYMBOLS),
        np.concatenate(byte_states),
        unpacked([terms.separate for terms in documents], NUM_SYMBOLS + 1),
    )

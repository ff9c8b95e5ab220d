"""Finds the text that two renderings of an answer have in common. Templates and normalizers change some of it."""

import difflib
import itertools
import re
from typing import NamedTuple

from tt_ext.teacher.alignment.vocabularies import STOP_SYMBOL

_MIN_MATCH = 8  # symbols. Two unrelated texts have shorter stretches in common by chance.
_WORD = re.compile(r"[A-Za-z0-9]+|[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)
# An answer without the white space and special tokens around it.
_TEXT = re.compile(r"[\x21-\xff](?:.*[\x21-\xff])?", re.DOTALL)


class Match(NamedTuple):
    student_start: int
    teacher_start: int
    length: int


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
        matches = _matching_words(student, teacher)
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


def _matching_words(student: str, teacher: str) -> list[Match]:
    """By words, since difflib takes quadratic time over an alphabet as small as that of bytes."""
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

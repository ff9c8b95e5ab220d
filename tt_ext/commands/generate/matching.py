"""Exact match: `answer_pattern` extracts the final answer from a text, and equal strings or numbers match."""

import re

from tt_ext.commands.generate.numbers import are_equal_numbers, is_number, number_around
from tt_ext.commands.generate.responses import without_inline_reasoning
from tt_ext.errors import UserError


class AnswerPattern:
    def __init__(self, pattern: str) -> None:
        try:
            self._regex = re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise UserError(
                f"answer_pattern is {pattern}, which is not a regular expression: {error}. "
                "Correct it, and quote it for the shell, as in 'answer_pattern=-?\\d+'."
            ) from error
        # If so, it is meant for any text that is only a number, such as a reference, however that is written.
        self._takes_bare_numbers = self._regex.fullmatch("1234567890") is not None

    def extract(self, text: str | None) -> str | None:
        """The last match after any reasoning: its first group that matched, or all of it if it has no group."""
        text = without_inline_reasoning(text or "")
        if self._takes_bare_numbers and is_number(text):
            return text.strip()
        groups = range(1, self._regex.groups + 1) or [0]
        for found in reversed(list(self._regex.finditer(text))):
            if (group := next((each for each in groups if (found[each] or "").strip()), None)) is not None:
                return _with_whole_numbers(found, group).strip()
        return None

    def matches(self, text: str | None, reference: str | None) -> bool:
        given, expected = self.extract(text), self.extract(reference)
        if given is None or expected is None:
            return False
        return given == expected or are_equal_numbers(given, expected)

    def describe_miss(self, reference: str) -> str:
        """For a message about references in which the pattern finds no answer."""
        return (
            f"The pattern is {self._regex.pattern}, and one such reference ends with {reference[-80:]!r}. "
            "It must match the references as well as the models' answers."
        )


def _with_whole_numbers(found: re.Match[str], group: int) -> str:
    """The group's text, with the rest of a number that it cuts: `\\d+` must not read 27.0 as 0.

    A cut stays where the pattern asks for it: between two digits, or before text that it matches, as in `(\\d+)/10`.
    """
    text, (start, end) = found.string, found.span(group)
    if any(character.isdecimal() for character in found[group]):
        if start == found.start() and not text[max(start - 1, 0) : start + 1].isdecimal():
            start = number_around(text, start)[0]
        if end == found.end() and not text[end - 1 : end + 1].isdecimal():
            end = number_around(text, end)[1]
    return text[start:end]

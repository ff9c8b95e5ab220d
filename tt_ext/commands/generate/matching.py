"""Exact match: `answer_pattern` extracts the final answer from a text, and equal strings match."""

import re

from tt_ext.data.chat.reasoning import THINK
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

    def extract(self, text: str | None) -> str | None:
        """The last match after any reasoning: its first group that matched, or all of it if it has no group."""
        # A model whose template knows no reasoning may still write a block inline, and may never close it.
        text = (text or "").rpartition(THINK.end)[2].partition(THINK.start)[0]
        for found in reversed(list(self._regex.finditer(text))):
            parts = found.groups() if self._regex.groups else [found[0]]
            if answer := next((part.strip() for part in parts if part and part.strip()), None):
                return answer
        return None

    def matches(self, text: str | None, reference: str | None) -> bool:
        expected = self.extract(reference)
        return expected is not None and self.extract(text) == expected

    def describe_miss(self, reference: str) -> str:
        """For a message about references in which the pattern finds no answer."""
        return (
            f"The pattern is {self._regex.pattern}, and one such reference ends with {reference[-80:]!r}. "
            "It must match the references as well as the models' answers."
        )

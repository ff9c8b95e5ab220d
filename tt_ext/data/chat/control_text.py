"""Keeps the text of a special token inside a message, such as <|im_end|>, from ending or starting a turn.

Each literal occurrence becomes a placeholder before the chat is rendered, so that every special token
in the rendered text is the template's own. The occurrences are then restored, and encoded as ordinary text.
"""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection
from typing import Any

import tokenizers

from tt_ext.data.chat.template import any_of
from tt_ext.data.samples import Chat

WARNING = "spell a control token inside a message. It is read as ordinary text, so it ends no turn."

# Letters and digits only, so that no template escapes a placeholder.
_PREFIX = "ttextcontrol"
_PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+)x")

Span = tuple[int, int]


class ControlText:
    """Added tokens that are not special, such as <tool_call>, are meant to be written, and stay tokens."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._by_id = {n: t.content for n, t in backend.get_added_tokens_decoder().items() if t.special}
        # The prefix gets a placeholder too, so that a row's own text is never taken for one.
        self._spellings = [_PREFIX, *self._by_id.values()]
        self._numbers = {spelling: number for number, spelling in enumerate(self._spellings)}
        self._pattern = any_of(frozenset(self._spellings))

    def masked(self, chat: Chat, reasoning_tags: Collection[str]) -> tuple[Chat, set[str]]:
        """The chat with placeholders, and the special tokens they replace. Answers keep `reasoning_tags`."""
        spelled: set[str] = set()

        def mask(value: Any, kept: Collection[str] = ()) -> Any:
            if isinstance(value, str):
                return self._pattern.sub(lambda found: placeholder(found[0], kept), value)
            if isinstance(value, dict):
                return {mask(key): mask(item) for key, item in value.items()}
            return [mask(item) for item in value] if isinstance(value, list) else value

        def placeholder(spelling: str, kept: Collection[str]) -> str:
            if any(spelling in tag for tag in kept):
                return spelling
            spelled.add(spelling)
            return f"{_PREFIX}{self._numbers[spelling]}x"

        messages = [
            {
                key: mask(value, reasoning_tags if (message["role"], key) == ("assistant", "content") else ())
                for key, value in message.items()
            }
            for message in chat.messages
        ]
        return dataclasses.replace(chat, messages=messages, tools=mask(chat.tools)), spelled - {_PREFIX}

    def restored(self, masked_text: str) -> tuple[str, list[Span]]:
        """Replaces the placeholders by their original text, and returns the spans of that text too."""
        text, spans = "", []
        for number, part in enumerate(_PLACEHOLDER.split(masked_text)):
            if number % 2:
                part = self._spellings[int(part)]
                spans.append((len(text), len(text) + len(part)))
            text += part
        return text, spans

    def spelled_out(
        self, ids: list[int], offsets: list[Span], spelled: list[Span], text: str
    ) -> list[list[int]]:
        """Each token of `text` in a list, but a control token within `spelled` as its ordinary tokens."""
        starts = {start for start, _ in spelled}
        return [
            self._plain.encode(text[slice(*span)], add_special_tokens=False).ids
            # A token's span includes any white space that it strips.
            if token in self._by_id and text.find(self._by_id[token], *span) in starts
            else [token]
            for token, span in zip(ids, offsets, strict=True)
        ]

    def restored_offsets(self, masked_text: str) -> Callable[[int], int]:
        """Maps an offset in `masked_text` to the same place in its restored text."""
        found = list(_PLACEHOLDER.finditer(masked_text))
        ends = [each.end() for each in found]
        shifts = [
            0,
            *itertools.accumulate(len(self._spellings[int(each[1])]) - len(each[0]) for each in found),
        ]
        return lambda offset: offset + shifts[bisect.bisect_right(ends, offset)]

    @functools.cached_property
    def _plain(self) -> Any:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

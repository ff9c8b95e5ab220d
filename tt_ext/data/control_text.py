"""Keeps a message that spells a control token, such as <|im_end|>, from ending or starting a turn."""

import dataclasses
import functools
import re
from typing import Any

import tokenizers

from tt_ext.data.samples import Chat

_MASK = "\ue002"
Span = tuple[int, int]


class ControlText:
    """Added tokens that are not special, such as <think>, are meant to be written, and stay tokens."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._ids = {t.content: n for n, t in backend.get_added_tokens_decoder().items() if t.special}
        self._pattern = re.compile(
            "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        )

    def occurs_in(self, chat: Chat) -> bool:
        return any(self._pattern.search(message["content"]) for message in chat.messages)

    def masked(self, chat: Chat) -> Chat:
        """It renders to text of the same length, in which only the template has written control tokens."""
        messages = [
            {**message, "content": self._pattern.sub(lambda found: _MASK * len(found[0]), message["content"])}
            for message in chat.messages
        ]
        return dataclasses.replace(chat, messages=messages)

    def spelled_out(
        self, masked_text: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """The encoding, with each control token that a message spelled broken into ordinary tokens."""
        spellings = {number: text for text, number in self._ids.items()}
        pairs: list[tuple[int, Span]] = []
        for number, span in zip(ids, offsets, strict=True):
            is_spelled = number in spellings and _MASK in masked_text[slice(*span)]
            pieces = (
                self._plain.encode(spellings[number], add_special_tokens=False).ids
                if is_spelled
                else [number]
            )
            pairs += [(piece, span) for piece in pieces]
        return [number for number, _ in pairs], [span for _, span in pairs]

    @functools.cached_property
    def _plain(self) -> Any:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

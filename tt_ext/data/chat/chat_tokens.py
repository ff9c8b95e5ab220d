"""Turns a chat's rendered documents into tokens, and marks those of its completions as supervised."""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers

from tt_ext.data.chat.control_text import ControlText, Span
from tt_ext.data.chat.turns import Completion, RenderedDocument
from tt_ext.data.samples import BadRow, Document, document


def encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> Any:
    try:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    except (TypeError, UnicodeError) as error:
        raise BadRow("its text holds half of a surrogate pair, which is not valid Unicode") from error


class ChatTokens:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self.control_text = ControlText(backend)
        added = backend.get_added_tokens_decoder()
        self._added_ids = set(added)
        # The tokenizer first splits the raw text at these tokens, so encoding can restart at any of them.
        self._boundary_ids = {n for n, token in added.items() if not (token.normalized or token.single_word)}

    def documents(self, rendered: list[RenderedDocument]) -> Iterator[Document]:
        previous = ""
        ids: list[int] = []
        offsets: list[Span] = []
        for masked_text, completions in rendered:
            text, spelled = self.control_text.restored(masked_text)
            ids, offsets = self._encode_reusing(text, previous, ids, offsets)
            previous = text
            if spelled:
                completions = self._in_restored_text(masked_text, completions)
                yield self._labelled(
                    text, *self.control_text.spelled_out(ids, offsets, spelled, text), completions
                )
            else:
                yield self._labelled(text, ids, offsets, completions)

    def _encode_reusing(
        self, text: str, previous: str, ids: list[int], offsets: list[Span]
    ) -> tuple[list[int], list[Span]]:
        """The documents of a split chat share their history, which is tokenised only once."""
        shared = bisect.bisect_left(offsets, True, key=lambda span: not text.startswith(previous[: span[1]]))
        kept = next((index for index in reversed(range(shared)) if ids[index] in self._boundary_ids), 0)
        if not kept:
            encoding = encode(self._backend, text)
            return encoding.ids, encoding.offsets
        at = offsets[kept][0]
        encoding = encode(self._backend, text[at:])
        return ids[:kept] + encoding.ids, offsets[:kept] + [(a + at, b + at) for a, b in encoding.offsets]

    def _in_restored_text(self, masked_text: str, completions: list[Completion]) -> list[Completion]:
        moved, masked_at, at = [], 0, 0
        for completion in completions:
            start = at + len(self.control_text.restored(masked_text[masked_at : completion.start])[0])
            at = start + len(self.control_text.restored(masked_text[completion.start : completion.end])[0])
            masked_at = completion.end
            moved.append(completion._replace(start=start, end=at))
        return moved

    def _labelled(
        self, text: str, ids: list[int], offsets: list[Span], completions: list[Completion]
    ) -> Document:
        tokens, supervised = np.array(ids, dtype=np.int32), np.zeros(len(ids), dtype=bool)
        # Last completion first, because splitting a token shifts the indices after it.
        for start, end, starts_in_reasoning, _ in reversed(completions):
            first = bisect.bisect_right(offsets, start, key=lambda span: span[1])
            after = bisect.bisect_left(offsets, end, key=lambda span: span[0])
            supervised[first:after] = True
            if first == after or offsets[first][0] >= start:
                continue
            # One token holds the end of the prompt and the start of the completion.
            token_start, token_end = offsets[first]
            if ids[first] in self._added_ids and not text[start:token_end].strip():
                supervised[first] = False  # A prompt token that absorbed the white space after it.
            elif starts_in_reasoning:
                # "<think>\n" and "\n</think>" give one token for both line breaks, which inference never sees.
                head = encode(self._backend, text[token_start:start]).ids
                tail = encode(self._backend, text[start:token_end]).ids
                whole, *parts = (self._backend.id_to_token(n) or "" for n in (ids[first], *head, *tail))
                if "".join(parts) == whole:  # SentencePiece may have added a space to each part.
                    flags = [False] * len(head) + [True] * len(tail)
                    tokens = np.concatenate([tokens[:first], head + tail, tokens[first + 1 :]])
                    supervised = np.concatenate([supervised[:first], flags, supervised[first + 1 :]])
        return document(tokens, supervised)

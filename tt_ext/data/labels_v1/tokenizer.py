"""How labels version 1 turns chats and text into tokens."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tt_ext.data.chat.tokenizer_loading import load_tokenizer
from tt_ext.data.labels_v1.template import ChatTemplate
from tt_ext.data.samples import BadRow, Chat, Document, document
from tt_ext.errors import UserError

_MASK = "\ue002"
Span = tuple[int, int]


class Tokenizer:
    """Stands in for an `HFTokenizer`, also where a data set of torchtune's or the user's calls it."""

    def __init__(self, current: Any) -> None:
        self._current = current
        self.max_seq_len: int | None = current.max_seq_len
        folder = Path(current.hf.name_or_path)
        self._backend = load_tokenizer(folder, current.source, follow_file=False).backend_tokenizer
        self._control_ids = set(self._backend.get_added_tokens_decoder())
        self.control_text = ControlText(self._backend)
        self.template = None
        if current.template is not None:
            self.template = ChatTemplate(current.template.text, current.template_owner.apply_chat_template)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_current"), name)

    def encode_chat(self, chat: Chat) -> Document:
        """Supervises each trained answer and its end-of-turn token."""
        if self.template is None:
            raise UserError(
                f"The data holds chats, but neither {self.source} nor the teacher has a chat template. "
                "Pass tokenizer.chat_template=FILE, or use an instruct checkpoint or plain text."
            )
        text, answers = self.template.render(chat)
        encoding = self._encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets
        if self.control_text.occurs_in(chat):
            masked, answers = self.template.render(self.control_text.masked(chat))
            if len(masked) != len(text):
                raise BadRow("a message spells a control token that the chat template itself acts on")
            ids, offsets = self.control_text.spelled_out(masked, ids, offsets)
        supervised = np.zeros(len(ids) + 1, dtype=bool)
        for start, end in answers:
            first = bisect.bisect_right(offsets, start, key=lambda span: span[1])
            after = bisect.bisect_left(offsets, end, key=lambda span: span[0])
            closing = self._end_of_turn(text, end, ids, offsets, after)
            if closing == len(ids) and self.eos_id is not None:
                # The template ends a chat with nothing, so the student could never stop.
                ids.append(self.eos_id)
            supervised[first : after if closing is None else closing + 1] = True
        return document(ids, supervised[: len(ids)])

    def _end_of_turn(
        self, text: str, end: int, ids: list[int], offsets: list[tuple[int, int]], after: int
    ) -> int | None:
        """The index of the control token that closes an answer; past the last if only space follows."""
        for index in range(after, len(offsets)):
            if ids[index] in self._control_ids:
                return index
            if text[end : offsets[index][1]].strip():
                return None
        return len(offsets)

    def encode(self, text: str, add_bos: bool = True, add_eos: bool = True) -> list[int]:
        ids: list[int] = self._encode(text, add_special_tokens=add_bos).ids
        return (
            [*ids, self.eos_id] if add_eos and self.eos_id is not None and ids[-1:] != [self.eos_id] else ids
        )

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError) as error:
            raise BadRow("its text holds half of a surrogate pair, which is not valid Unicode") from error

    def __call__(self, sample: Mapping[str, Any], inference: bool = False) -> dict[str, Any]:
        """For torchtune's data sets: its messages become tokens, and a mask that is True where not trained."""
        messages = sample["messages"]
        turns = [{"role": m.role.replace("ipython", "tool"), "content": m.text_content} for m in messages]
        chat = self.encode_chat(Chat(turns, [not m.masked for m in messages]))
        trains_on_input = not any(m.masked for m in messages)
        mask = np.zeros_like(chat.supervised) if trains_on_input else ~chat.supervised
        rest = {key: value for key, value in sample.items() if key != "messages"}
        return rest | {
            "tokens": chat.tokens.tolist()[: self.max_seq_len],
            "mask": mask.tolist()[: self.max_seq_len],
        }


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
            docs = (
                self._plain.encode(spellings[number], add_special_tokens=False).ids
                if is_spelled
                else [number]
            )
            pairs += [(doc, span) for doc in docs]
        return [number for number, _ in pairs], [span for _, span in pairs]

    @functools.cached_property
    def _plain(self) -> Any:
        plain = tokenizers.Tokenizer.from_str(self._backend.to_str())
        plain.encode_special_tokens = True
        return plain

"""From one row to its documents: parses the row, then encodes the chat or text that it holds."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import EMPTY_ANSWER, Findings
from tt_ext.data.chat.reasoning import is_empty_answer
from tt_ext.data.chat.text_rows import HFEncoder, foreign_marker_warnings
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import TorchtuneEncoder
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import LONGEST_CHAT, BadRow, Chat, Document, Encoded, document


class Encoder(Protocol):
    """What encoding a row needs of a tokenizer, whether it is Hugging Face's or torchtune's."""

    @property
    def fingerprint(self) -> str | None:
        """Part of the token cache's key. None turns that cache off."""

    def encode_chat(self, chat: Chat) -> Encoded: ...

    def encode_text(self, text: str) -> Encoded: ...

    def encode_rendered_pair(self, prompt: str, completion: str) -> Document | None:
        """Encodes a prompt and completion that are already in the chat template's format, or returns None."""

    def without_bos_and_eos(self, prompt: str, completion: str) -> tuple[str, str]:
        """Removes the start and end tokens that the row's text contains and the template will add again."""


def encoder_for(tokenizer: Tokenizer) -> Encoder:
    return HFEncoder(tokenizer) if isinstance(tokenizer, HFTokenizer) else TorchtuneEncoder(tokenizer)


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    columns: Mapping[str, str] | None
    train_on_input: bool

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self.tokenizer)

    def __call__(self, row: Any) -> Encoded:
        sample, findings, is_text_pair = layouts.parse(row, self.columns)
        if sample is None:
            return Encoded([], is_marked_bad=True)
        if isinstance(sample, Document):
            encoded = Encoded([sample])
        elif isinstance(sample, str):
            encoded = self._encoder.encode_text(sample)
        else:
            _check_length(sample)
            encoded = self._encode_pair(sample, findings) if is_text_pair else self._encode_chat(sample)
            if self.train_on_input:
                encoded = encoded._replace(documents=_supervise_inputs(encoded.documents))
        return encoded._replace(
            warnings=(*findings.warnings, *encoded.warnings), unread_columns=tuple(findings.unread_columns)
        )

    def _encode_pair(self, chat: Chat, findings: Findings) -> Encoded:
        """Encodes a prompt and a completion given as strings, which may be rendered already."""
        *system, question, answer = chat.messages
        prompt, completion = question["content"], answer["content"]
        if (rendered := self._encoder.encode_rendered_pair(prompt, completion)) is not None:
            # The template is not applied again, so these columns have no effect, and the user must be told.
            extras = {"system": system, "tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
            findings.unread_columns += [name for name, value in extras.items() if value]
            return Encoded([rendered], is_chat=True)
        prompt, completion = self._encoder.without_bos_and_eos(prompt, completion)
        findings.warnings += foreign_marker_warnings(prompt)
        if is_empty_answer(completion):
            return Encoded([], is_chat=True, warnings=(EMPTY_ANSWER,))
        messages = [*system, question | {"content": prompt}, answer | {"content": completion}]
        return self._encode_chat(dataclasses.replace(chat, messages=messages))

    def _encode_chat(self, chat: Chat) -> Encoded:
        has_answer = any(message["role"] == "assistant" for message in chat.messages)
        if not (any(chat.trained) or (self.train_on_input and has_answer)):
            return Encoded([], is_chat=True)
        if self.train_on_input:
            chat = dataclasses.replace(chat, trained=[m["role"] == "assistant" for m in chat.messages])
        return self._encoder.encode_chat(chat)


def _check_length(chat: Chat) -> None:
    length = sum(len(m["content"]) + len(m.get("reasoning_content", "")) for m in chat.messages)
    calls = [m["tool_calls"] for m in chat.messages if "tool_calls" in m]
    if calls or chat.tools:
        length += len(json.dumps([calls, chat.tools], ensure_ascii=False, default=str))
    if length > LONGEST_CHAT:
        raise BadRow(f"it is longer than the limit of {LONGEST_CHAT:,} characters for a chat")


def _supervise_inputs(documents: Sequence[Document]) -> list[Document]:
    """Supervises every token. The prefix that a split chat's documents share is trained only in the first."""
    result, previous = [], np.empty(0, dtype=np.int32)
    for tokens, supervised, _ in documents:
        shared = np.logical_and.accumulate(tokens[: len(previous)] == previous[: len(tokens)]).sum()
        result.append(document(tokens, supervised | (np.arange(len(tokens)) >= shared)))
        previous = tokens
    return result

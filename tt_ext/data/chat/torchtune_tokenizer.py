"""Adapts a torchtune tokenizer, or the user's own, to the `Encoder` protocol of encoder.py."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets.fingerprint import Hasher
from torchtune.data import Message

from tt_ext.data.chat.text_rows import foreign_marker_warnings
from tt_ext.data.samples import (
    BadRow,
    Chat,
    Document,
    Encoded,
    Tokenizer,
    document,
    prompt_document,
    text_with_calls,
)
from tt_ext.errors import first_line


@dataclass(frozen=True)
class TorchtuneEncoder:
    """These tokenizers have no Jinja template, so text that is already rendered cannot be recognised."""

    tokenizer: Tokenizer

    @property
    def fingerprint(self) -> str | None:
        """None for the user's own class, whose code may have changed since the last run."""
        parts = [self.tokenizer, getattr(self.tokenizer, "prompt_template", None) or self.tokenizer]
        is_stock = all(type(part).__module__.startswith("torchtune.") for part in parts)
        return Hasher.hash(self.tokenizer) if is_stock else None

    def encode_chat(self, chat: Chat) -> Encoded:
        messages = [_message(*pair) for pair in zip(chat.messages, chat.trained, strict=True)]
        sample = self._call(messages)
        return Encoded([document(sample["tokens"], np.logical_not(sample["mask"]))], True, _warnings(chat))

    def encode_prompt(self, chat: Chat) -> Encoded:
        # As in torchtune's generate recipe, an empty last answer makes the tokenizer write the assistant's header.
        messages = [*(_message(message, False) for message in chat.messages), Message("assistant", "")]
        return Encoded(
            [prompt_document(self._call(messages, inference=True)["tokens"])], True, _warnings(chat)
        )

    def _call(self, messages: list[Message], **options: bool) -> dict[str, Any]:
        try:
            with without_truncation(self.tokenizer):
                return self.tokenizer({"messages": messages}, **options)
        except (ValueError, KeyError, RuntimeError) as error:
            raise BadRow(f"the tokenizer refuses it: {first_line(error)}") from error

    def encode_text(self, text: str) -> Encoded:
        ids = self.tokenizer.encode(text, add_bos=True, add_eos=True) if text.strip() else []
        return Encoded([document(ids, np.ones(len(ids)))], False, foreign_marker_warnings(text))

    def encode_rendered_pair(self, prompt: str, completion: str) -> Document | None:
        return None

    def encode_rendered_prompt(self, prompt: str) -> Document | None:
        return None

    def without_bos_and_eos(self, prompt: str, completion: str) -> tuple[str, str]:
        return prompt, completion


def _warnings(chat: Chat) -> tuple[str, ...]:
    """A warning for each part of the chat that torchtune's `Message` cannot hold."""
    answers = [message for message, trained in zip(chat.messages, chat.trained, strict=True) if trained]
    found = {
        "hold reasoning in a field, which is not trained": any(m.get("reasoning_content") for m in answers),
        "hold tool calls, each of which is written as a line of JSON": any(
            message.get("tool_calls") for message in chat.messages
        ),
        "hold tool definitions, which are left out": chat.tools,
        "hold a speaker's name, which is left out": any(
            message.get("name") and message["role"] != "tool" for message in chat.messages
        ),
        "set chat_template_kwargs, which have no effect": chat.template_kwargs,
    }
    hint = "To render them with the model's chat template, use tt_ext.data.hf_tokenizer."
    return tuple(f"{loss} with a torchtune tokenizer. {hint}" for loss, holds in found.items() if holds)


def _message(message: Mapping[str, Any], trained: bool) -> Message:
    return Message(message["role"].replace("tool", "ipython"), text_with_calls(message), masked=not trained)


@contextmanager
def without_truncation(tokenizer: Tokenizer) -> Iterator[None]:
    """torchtune truncates silently, and may add an end token there. tokenising.py truncates and counts instead."""
    limit, tokenizer.max_seq_len = tokenizer.max_seq_len, None
    try:
        yield
    finally:
        tokenizer.max_seq_len = limit

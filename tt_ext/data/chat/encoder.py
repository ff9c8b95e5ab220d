"""From one parsed row to its documents: encodes the chat or text that it holds."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Protocol

from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import EMPTY_ANSWER
from tt_ext.data.chat.reasoning import is_empty_answer
from tt_ext.data.chat.teacher_view import TeacherRenderer
from tt_ext.data.chat.text_rows import HFEncoder, foreign_marker_warnings
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.chat.torchtune_tokenizer import TorchtuneEncoder
from tt_ext.data.samples import (
    LONGEST_CHAT,
    BadRow,
    Chat,
    Document,
    Encoded,
    Tokenizer,
    with_supervised_inputs,
)

LAST_TURN_REFUSED = (
    "end with turns that have no answer and that the chat template refuses, so only their earlier answers are "
    "used. Remove those turns."
)
TRAINS_ON_INPUT = "trains on its input", "Set dataset.train_on_input=False"
_IS_RENDERED = "holds text that the student's chat template has rendered already"
_GIVE_MESSAGES = "Give its messages or its plain text instead"


class Encoder(Protocol):
    """What encoding a row needs of a tokenizer, whether it is Hugging Face's or torchtune's."""

    @property
    def fingerprint(self) -> str | None:
        """Part of the token cache's key. None turns that cache off."""

    def encode_chat(self, chat: Chat) -> Encoded: ...

    def encode_prompt(self, chat: Chat) -> Encoded: ...

    def encode_text(self, text: str) -> Encoded: ...

    def encode_rendered_pair(self, prompt: str, completion: str) -> Document | None:
        """Encodes a prompt and completion that are already in the chat template's format, or returns None."""

    def encode_rendered_prompt(self, prompt: str) -> Document | None:
        """Likewise, for a prompt alone."""

    def without_bos_and_eos(self, prompt: str, completion: str) -> tuple[str, str]:
        """Removes the start and end tokens that the row's text contains and the template will add again."""


def encoder_for(tokenizer: Tokenizer) -> Encoder:
    return HFEncoder(tokenizer) if isinstance(tokenizer, HFTokenizer) else TorchtuneEncoder(tokenizer)


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    train_on_input: bool
    teacher: TeacherRenderer

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self.tokenizer)

    def __call__(self, parsed: layouts.Parsed) -> Encoded:
        sample, findings = parsed.sample, parsed.findings
        if sample is None:
            return Encoded([], is_marked_bad=True)
        without_view = functools.partial(self.teacher.without_view, parsed.teacher_prompt)
        if isinstance(sample, Document):
            findings.warnings += without_view("holds token ids", _GIVE_MESSAGES)
            encoded = Encoded([sample])
        elif isinstance(sample, str):
            encoded = self._encoder.encode_text(sample)
            if encoded.is_chat:
                findings.warnings += without_view(_IS_RENDERED, _GIVE_MESSAGES)
            encoded = self.teacher.add_to_text(encoded, sample, parsed.teacher_prompt)
        else:
            _check_length(sample)
            is_text = parsed.is_text_pair or parsed.is_text_prompt
            encoded = self._encode_strings(sample, parsed) if is_text else self._encode_chat(sample, parsed)
            if self.train_on_input:
                findings.warnings += without_view(*TRAINS_ON_INPUT)
                encoded = encoded._replace(documents=with_supervised_inputs(encoded.documents))
        return encoded._replace(
            warnings=(*findings.warnings, *encoded.warnings), unread_columns=tuple(findings.unread_columns)
        )

    def _encode_strings(self, chat: Chat, parsed: layouts.Parsed) -> Encoded:
        """Encodes a prompt and any completion that were given as strings, which may be rendered already."""
        findings, asked = parsed.findings, chat.before_last_answer()
        *system, question = asked.messages
        prompt, completion = question["content"], "" if chat.is_prompt else chat.messages[-1]["content"]
        if chat.is_prompt:
            rendered = self._encoder.encode_rendered_prompt(prompt)
        else:
            rendered = self._encoder.encode_rendered_pair(prompt, completion)
        if rendered is not None:
            findings.warnings += self.teacher.without_view(
                parsed.teacher_prompt, _IS_RENDERED, _GIVE_MESSAGES
            )
            # The template is not applied again, so these columns have no effect, and the user must be told.
            extras = {"system": system, "tools": chat.tools, "chat_template_kwargs": chat.template_kwargs}
            findings.unread_columns += [name for name, value in extras.items() if value]
            return Encoded([rendered], is_chat=True)
        prompt, completion = self._encoder.without_bos_and_eos(prompt, completion)
        findings.warnings += foreign_marker_warnings(prompt)
        messages = [*system, question | {"content": prompt}]
        if is_empty_answer(completion):
            findings.warnings += [] if chat.is_prompt else [EMPTY_ANSWER]
            return self._encode_chat(dataclasses.replace(asked, messages=messages), parsed)
        messages.append(chat.messages[-1] | {"content": completion})
        return self._encode_chat(dataclasses.replace(chat, messages=messages), parsed)

    def _encode_chat(self, chat: Chat, parsed: layouts.Parsed) -> Encoded:
        """The documents of its answers, and then one for the prompt if its last turn has no answer."""
        teacher, row_prompt = self.teacher, parsed.teacher_prompt
        if self.train_on_input:
            chat = dataclasses.replace(chat, trained=[m["role"] == "assistant" for m in chat.messages])
            # Both models are scored on every token, so they must read the same ones.
            teacher, row_prompt = TeacherRenderer(self.tokenizer), None
        answered = Encoded([], is_chat=True)
        if any(chat.trained):
            answered = teacher.add_to_chat(self._encoder.encode_chat(chat), chat, row_prompt)
        if not chat.is_prompt:
            return answered
        try:
            asked = teacher.add_to_prompt(self._encoder.encode_prompt(chat), chat, row_prompt)
        except BadRow:
            if not any(chat.trained):
                raise
            asked = Encoded([], warnings=(LAST_TURN_REFUSED,))
        return answered._replace(
            documents=[*answered.documents, *asked.documents],
            warnings=(*answered.warnings, *asked.warnings),
            unpaired_answers=answered.unpaired_answers + asked.unpaired_answers,
            teacher_prefix=answered.teacher_prefix or asked.teacher_prefix,
        )


def _check_length(chat: Chat) -> None:
    length = sum(len(m["content"]) + len(m.get("reasoning_content", "")) for m in chat.messages)
    calls = [m["tool_calls"] for m in chat.messages if "tool_calls" in m]
    if calls or chat.tools:
        length += len(json.dumps([calls, chat.tools], ensure_ascii=False, default=str))
    if length > LONGEST_CHAT:
        raise BadRow(f"it is longer than the limit of {LONGEST_CHAT:,} characters for a chat")

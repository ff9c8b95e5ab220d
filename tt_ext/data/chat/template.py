"""Renders messages with a checkpoint's chat template, and finds how that template ends an assistant turn.

Templates declare nothing about themselves. So this module and its neighbours learn a template's conventions
by rendering small probe chats, whose texts are markers that can be found again in the output.
"""

import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from tt_ext.data.samples import BadRow
from tt_ext.errors import UserError, first_line

Message = dict[str, Any]

# Some templates write today's date. The same rows must give the same tokens tomorrow, or no run could resume.
_PINNED_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# Arguments of the renderer itself, which would change what a rendering means.
RESERVED_KWARGS = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "messages",
        "return_assistant_tokens_mask",
    }
)

# Rows may bring their own template kwargs, so the cache of probe results needs a size limit.
cached_probe = functools.lru_cache(maxsize=128)


def marker(name: str | int) -> str:
    """Letters and digits only, so that no template trims or escapes it."""
    return f"ttextmarker{name}x"


QUESTION, ANSWER = marker("question"), marker("answer")
PROBE_QUESTION: Message = {"role": "user", "content": QUESTION}
PROBE_ANSWER: Message = {"role": "assistant", "content": ANSWER}


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """Immutable and hashable: what is learned about a template depends on nothing but these fields."""

    text: str
    special_tokens: tuple[tuple[str, str], ...]  # bos_token and the like, as the template reads them
    control_tokens: frozenset[str]  # the tokenizer's added tokens
    configured_stops: frozenset[str]  # the tokens on which the checkpoint's own settings stop generation
    eos_token: str  # empty if the tokenizer has none
    kwargs_json: str = "{}"

    @functools.cached_property
    def kwargs(self) -> dict[str, Any]:
        return json.loads(self.kwargs_json)

    def with_kwargs(self, kwargs: Mapping[str, Any]) -> "ChatTemplate":
        return dataclasses.replace(self, kwargs_json=json.dumps({**self.kwargs, **kwargs}, default=str))

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        if _needs_content_parts(self):
            messages = [_with_content_parts(message) for message in messages]
        return self._render(messages, tools, add_generation_prompt)

    def probe(
        self, messages: Sequence[Message], tools: list[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        """Like `render`, but empty where the template refuses the messages."""
        try:
            return self.render(messages, tools, add_generation_prompt)
        except BadRow:
            return ""

    def _render(
        self, messages: Sequence[Message], tools: list[Any] | None, add_generation_prompt: bool
    ) -> str:
        # `apply_chat_template` calls this too, but first removes `content: None`, by which DeepSeek's
        # templates recognise a tool call. The import is slow, and stock configs do not need it.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = dict(self.special_tokens) | self.kwargs | ({"tools": tools} if tools else {})
        try:
            texts, _ = render_jinja_template(
                [list(map(_with_thinking, messages))],
                chat_template=_with_pinned_date(self.text),
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {first_line(error)}. "
                "Pass a corrected one as tokenizer.chat_template=FILE."
            ) from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise BadRow(f"the chat template refuses its turns ({roles}): {first_line(error)}") from error
        return texts[0]

    def find_control_tokens(self, text: str) -> list[re.Match[str]]:
        return list(any_of(self.control_tokens).finditer(text))

    def common_prefix_length(self, text: str, other: str) -> int:
        """The length of the common prefix, shortened so that it never ends inside a control token of `text`."""
        differences = (i for i, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
        length = next(differences, min(len(text), len(other)))
        cut = (
            found.start() for found in self.find_control_tokens(text) if found.start() < length < found.end()
        )
        return next(cut, length)


class _AnswerEnd(NamedTuple):
    stop_token: str  # the last token that the model writes
    trailer: str  # what the template writes after it, such as ChatML's line break
    is_rendered: bool  # False if the template leaves the stop token out


@cached_probe
def answer_end(template: ChatTemplate) -> _AnswerEnd:
    chat = [PROBE_QUESTION, PROBE_ANSWER]
    at_end = text_after(ANSWER, template.probe(chat))
    in_history = text_after(ANSWER, template.probe([*chat, PROBE_QUESTION], add_generation_prompt=True))
    tokens = template.find_control_tokens(at_end)
    if not tokens:
        return _AnswerEnd(implied_stop_token(template, in_history.removeprefix(at_end)), "", False)

    # A turn may close with several tokens, as Cohere2's does. A token that is absent when the chat goes on,
    # such as Phi's eos, closes the chat and not the turn. Ordinary text belongs to the next turn's header.
    shared = template.common_prefix_length(at_end, in_history)
    closing = [token for token in tokens if token.end() <= shared]
    if not closing or any_of(template.control_tokens).sub("", at_end[tokens[0].end() :]).strip():
        closing = tokens[:1]
    stop = next((token for token in closing if token[0] in template.configured_stops), closing[-1])
    return _AnswerEnd(stop[0], at_end[stop.end() :], True)


def implied_stop_token(template: ChatTemplate, next_turn: str) -> str:
    """For a template that ends a turn with nothing. GLM stops by writing the next turn's role token."""
    found = any_of(template.configured_stops).match(next_turn)
    return found[0] if found else template.eos_token


def without_nulls(row_kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Arrow gives every row every key, with null for those that it never had."""
    return {name: value for name, value in (row_kwargs or {}).items() if value is not None}


def text_after(mark: str, text: str) -> str:
    """Empty if `mark` is not in `text`."""
    return text.rpartition(mark)[2] if mark in text else ""


@cached_probe
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Prefers the longest, as a tokenizer does."""
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


@cached_probe
def _needs_content_parts(template: ChatTemplate) -> bool:
    """Some templates of vision models read only a list of parts, and render a string as nothing."""

    def keeps_question(message: Message) -> bool:
        try:
            return QUESTION in template._render([message], None, True)
        except BadRow:
            return False

    return not keeps_question(PROBE_QUESTION) and keeps_question(_with_content_parts(PROBE_QUESTION))


def _with_thinking(message: Message) -> Message:
    """gpt-oss and LFM2.5 read reasoning under that name, which only recent versions of transformers add."""
    reasoning = message.get("reasoning_content")
    return message if reasoning is None else {"thinking": reasoning, **message}


def _with_content_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"] or ""}]}


@cached_probe
def _with_pinned_date(text: str) -> str:
    return _TODAY.sub(lambda found: json.dumps(_PINNED_DATE.strftime(found[2])), text)

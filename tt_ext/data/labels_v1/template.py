"""How labels version 1 renders a chat, and finds the answers in the result.

Few templates mark the answers. So the chat is rendered again with a marker for each one: what lies between
the markers is scaffold, and what takes their place in the real text is the answer.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from tt_ext.data.samples import BadRow, Chat
from tt_ext.errors import first_line

_MARKER = "\ue000tt_ext\ue001"
# Some templates write today's date. The same rows must give the same tokens tomorrow, or no run could resume.
_PINNED_DATE = datetime.datetime(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class ChatTemplate:
    def __init__(self, text: str, apply: Callable[..., str]) -> None:
        self.text = text
        pinned = _TODAY.sub(lambda found: json.dumps(_PINNED_DATE.strftime(found[2])), text)
        self._apply = functools.partial(apply, chat_template=pinned, tokenize=False)
        self._known_roles = {"user", "assistant"}

    def render(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where each trained answer starts and ends in it."""
        messages = [self._with_calls_as_text(message) for message in chat.messages]
        text = self._render(messages, chat.tools)
        self._check_roles(messages, chat.tools)
        marked = [
            {"role": "assistant", "content": _MARKER} if message["role"] == "assistant" else message
            for message in messages
        ]
        scaffold = self._render(marked, chat.tools).split(_MARKER)
        trained = [flag for flag, m in zip(chat.trained, messages, strict=True) if m["role"] == "assistant"]
        if len(scaffold) != len(trained) + 1:
            raise BadRow("the chat template leaves out or repeats an assistant turn")
        return text, [span for span, flag in zip(_gaps(text, scaffold), trained, strict=True) if flag]

    def _render(self, messages: list[dict[str, Any]], tools: list[Any] | None) -> str:
        try:
            return self._apply(messages, tools=tools)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise BadRow(f"the chat template refuses its turns ({roles}): {first_line(error)}") from error

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message or "tool_calls" in self.text:
            return message
        return {"role": message["role"], "content": text_with_calls(message)}

    def _check_roles(self, messages: list[dict[str, Any]], tools: list[Any] | None) -> None:
        """A template may drop a role that it does not know, and say nothing."""
        for index, message in enumerate(messages):
            if message["role"] not in self._known_roles:
                probe = [*messages[:index], {**message, "content": _MARKER}, *messages[index + 1 :]]
                if "tt_ext" not in self._render(probe, tools):
                    raise BadRow(f"the chat template has no place for the role '{message['role']}'")
                self._known_roles.add(message["role"])


def text_with_calls(message: Mapping[str, Any]) -> str:
    """For a tokenizer or template that has no place for tool calls: each is a line of JSON."""
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _gaps(text: str, scaffold: list[str]) -> list[tuple[int, int]]:
    spans, at = [], 0
    for number, (before, after) in enumerate(itertools.pairwise(scaffold), 2):
        # A scaffold may end in something that the real answer replaces, such as an empty reasoning block.
        start = at + (len(before) if text.startswith(before, at) else _shared(text, at, before))
        if number == len(scaffold) and text.endswith(after):
            at = max(start, len(text) - len(after))
        else:
            at = _best_match(text, start, after)
        spans.append((start, at))
    return spans


def _best_match(text: str, start: int, piece: str) -> int:
    exact = text.find(piece, start)
    if exact >= 0:
        return exact
    candidates = [found.start() for found in re.compile(re.escape(piece[:4])).finditer(text, start)]
    if not candidates:
        raise BadRow("cannot tell where an answer ends in the chat template's output")
    return max(candidates, key=lambda at: _shared(text, at, piece))


def _shared(text: str, at: int, piece: str) -> int:
    pairs = zip(text[at : at + len(piece)], piece, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

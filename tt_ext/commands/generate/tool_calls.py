"""Finds the tool calls in a completion, in the syntax that the model's chat template renders calls in."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

from tt_ext.commands.generate.tool_schemas import Parameters
from tt_ext.data.chat.template import (
    PROBE_ANSWER,
    PROBE_QUESTION,
    ChatTemplate,
    Message,
    any_of,
    cached_probe,
    marker,
)
from tt_ext.data.chat.tool_calls import call_format
from tt_ext.data.chat.turns import render_chat
from tt_ext.data.samples import BadRow, Chat

_NAME = marker("function")
_ARGUMENTS = {marker("akey"): marker("avalue"), marker("bkey"): marker("bvalue")}
_MARKERS = any_of(frozenset([_NAME, *_ARGUMENTS, *_ARGUMENTS.values()]))
_CALL = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}


class UnreadableCall(Exception):
    """The completion starts a tool call that does not follow the template's syntax."""


@dataclass(frozen=True)
class _Syntax:
    """The text around the parts of a call with two arguments, in order."""

    first_opening: str  # before the first call's name
    opening: str  # the end of `first_opening`, which comes before every call's name
    before_key: str
    before_value: str
    between_arguments: str
    closing: str  # the start of `ending`, which follows every call
    ending: str  # after the last value of the last call
    is_supported: bool  # False if it writes the name twice

    @property
    def is_json(self) -> bool:
        return self.before_value.replace(" ", "") == '":"' and "{" in self.before_key


def probe_completion(template: ChatTemplate, answer: Message) -> str:
    """What the model would write for that answer, without its stop token. Empty if the template refuses it."""
    try:
        (rendered,), _ = render_chat(template, Chat([PROBE_QUESTION, answer], [False, True]))
    except BadRow:
        return ""
    span = rendered.completions[-1]
    text = rendered.text[span.start : span.end]
    tokens = template.find_control_tokens(text)
    return text[: tokens[-1].start()] if tokens and tokens[-1].end() == len(text) else text


def split_calls(template: ChatTemplate, text: str, tools: list[Any]) -> tuple[str, list[dict[str, Any]]]:
    """The text before the first call, and the calls. Raises `UnreadableCall`."""
    syntax = _syntax(template)
    if syntax is None:
        return text, []
    plain = probe_completion(template, PROBE_ANSWER)
    matches = re.finditer(rf"{_any_spacing(syntax.opening)}\s*([\w.-]+)", text) if syntax.opening else ()
    # Some models address a plain answer to the user, just as they address a call to a tool.
    found = [match for match in matches if match[0] not in plain]
    if not found:
        tokens = [token[0] for token in template.find_control_tokens(syntax.first_opening)]
        if any(
            start and start in text and start not in plain for start in (syntax.first_opening, *tokens[:1])
        ):
            raise UnreadableCall
        return text, []
    calls, parsed_to = [], 0
    for index, match in enumerate(found):
        if match.start() < parsed_to:
            continue  # It is part of the last call's arguments.
        if not syntax.is_supported:
            raise UnreadableCall
        if syntax.is_json:
            arguments, parsed_to = _json_arguments(text, match.end())
        else:
            end = found[index + 1].start() if index + 1 < len(found) else len(text)
            arguments, rest = _tagged_arguments(
                syntax, text[match.end() : end], Parameters.of(tools, match[1])
            )
            parsed_to = end - len(rest)
        calls.append({"type": "function", "function": {"name": match[1], "arguments": arguments}})
    # A message has no place for text after its calls. Mistral's models write the call's id there.
    if _words(text[parsed_to:]) - _words(syntax.ending) and '"id"' not in syntax.ending:
        raise UnreadableCall
    before = text[: found[0].start()]
    before = re.sub(rf"{_any_spacing(syntax.first_opening.removesuffix(syntax.opening))}\s*\Z", "", before)
    # gpt-oss addresses a call in a message's header, so what comes before it is not text.
    return "" if any_of(template.control_tokens).match(before) else before.rstrip(), calls


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


@cached_probe
def _syntax(template: ChatTemplate) -> _Syntax | None:
    def around_markers(count: int) -> list[str]:
        message = {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
        return _MARKERS.split(probe_completion(template, message))

    if call_format(template) is None or len(one := around_markers(1)) < 6:
        return None
    # A template may close an empty reasoning block first.
    first_opening = one[0].rpartition("</think>")[2].lstrip()
    opening, closing = first_opening, one[-1]
    if len(two := around_markers(2)) == 2 * len(one) - 1:
        between_calls = two[len(one) - 1]
        opening = _common_start(first_opening[::-1], between_calls[::-1])[::-1]
        closing = _common_start(closing, between_calls.removesuffix(opening))
    return _Syntax(
        first_opening, opening, one[-5], one[-4], one[-3], closing.rstrip(), one[-1], len(one) == 6
    )


def _common_start(text: str, other: str) -> str:
    return os.path.commonprefix([text, other])  # noqa: RUF071 (these are not paths)


def _any_spacing(text: str) -> str:
    return r"\s*".join(map(re.escape, text.split()))


def _json_arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """The first JSON object after `start`, and where it ends."""
    try:
        return json.JSONDecoder(parse_constant=_refuse).raw_decode(text, text.index("{", start))
    except (ValueError, RecursionError) as error:
        raise UnreadableCall from error


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _tagged_arguments(syntax: _Syntax, text: str, parameters: Parameters) -> tuple[dict[str, Any], str]:
    """The arguments, and the text after them. Tags give no types, so the tool's schema does."""
    if not text.startswith(syntax.before_key) and len(text) <= len(syntax.before_key + syntax.closing):
        return {}, ""
    body, closing, rest = text.removeprefix(syntax.before_key).rpartition(syntax.closing or "\0")
    if not (closing and text.startswith(syntax.before_key)):
        raise UnreadableCall
    arguments = {}
    for argument in body.split(syntax.between_arguments):
        key, separator, value = argument.partition(syntax.before_value)
        if not (separator and re.fullmatch(r"[\w.-]+", key)):
            raise UnreadableCall
        arguments[key] = parameters.value_of(key, value)
    return arguments, rest

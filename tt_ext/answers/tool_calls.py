"""Finds the tool calls in a completion, in the syntax that the model's chat template renders calls in.

Where that syntax writes the string "7" and the number 7 alike, the tool's schema gives an argument its type.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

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
from tt_ext.data.io.values import nested
from tt_ext.data.samples import BadRow, Chat

_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Data sets such as xLAM and BFCL use Python's names.
_NAMES = {kind.__name__: name for kind, name in _TYPE_OF.items()} | {name: name for name in _TYPE_OF.values()}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them


class Parameters:
    """A function's `parameters`: a JSON schema, or as in xLAM, a schema for each name."""

    def __init__(self, schema: Any) -> None:
        self._root = schema if isinstance(schema, dict) else {}

    @classmethod
    def of(cls, tools: list[Any], name: str) -> "Parameters":
        function: dict[str, Any] = next((each for each in _functions(tools) if each.get("name") == name), {})
        return cls(function.get("parameters") or function.get("input_schema"))

    def value_of(self, key: str, text: str) -> Any:
        """The text itself, unless it spells a value of another type that the schema allows."""
        schemas = self.schemas_by_key().get(key)
        if schemas is None:
            schemas = [each.get("additionalProperties") for each in self._branches([self._root])]
            if not (schemas := [each for each in schemas if isinstance(each, dict)]):
                return text
        members = [member for branch in self._branches(schemas) for member in _members(branch)]
        if text in members:
            return text
        value, types = _decoded(text), self.types_of(schemas)
        is_number = type(value) in (int, float)
        fits = _type_of(value) in types or (is_number and ({"integer", "number"} & types or value in members))
        return value if (fits or not types) and not isinstance(value, str) else text

    def schemas_by_key(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        listed = [each["properties"] for each in self._branches([self._root]) if "properties" in each]
        for properties in listed or [self._root]:
            for key, schema in properties.items() if isinstance(properties, dict) else ():
                if isinstance(schema, dict):
                    found.setdefault(key, []).append(schema)
        return found

    def types_of(self, schemas: list[Any]) -> set[str]:
        """Empty if they name none. Where a string is allowed, digits stay one, which keeps a leading zero."""
        types, is_nullable = set(), False
        for branch in self._branches(schemas):
            declared = branch.get("type")
            # Data sets also write "str, optional", "List[int]" and "STRING".
            names = re.findall(r"\w+", re.sub(r"(?<=list|dict)\[.*\]", "", str(declared or "").lower()))
            types |= {_NAMES[name] for name in names if name in _NAMES} | set(map(_type_of, _members(branch)))
            is_nullable |= bool({"null", "none", "optional"} & set(names)) or branch.get("nullable") is True
        types |= {"null"} if types and is_nullable else set()
        return types - {"integer", "number"} if "string" in types else types

    def _branches(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """The schemas, and all that they refer to or combine. Each comes once, so a cycle ends."""
        waiting, seen = list(schemas), set()
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(self._referred_to(schema.get("$ref")))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    waiting += schema[keyword] if isinstance(schema.get(keyword), list) else []

    def _referred_to(self, reference: Any) -> Any:
        """Only a pointer into this schema is followed, never a URL."""
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for part in reference.split("/")[1:]:
            children = {str(n): x for n, x in enumerate(target)} if isinstance(target, list) else target
            key = part.replace("~1", "/").replace("~0", "~")
            target = children.get(key) if isinstance(children, dict) else None
        return target


def with_plain_types(tools: list[Any]) -> list[dict[str, Any]]:
    """For transformers' `parse_response`, which reads lists of types, but neither `$ref` nor `enum`."""
    plain = []
    for name in (function.get("name") for function in _functions(tools)):
        parameters = Parameters.of(tools, name)
        properties = {
            key: {"type": sorted(parameters.types_of(schemas))}
            for key, schemas in parameters.schemas_by_key().items()
        }
        function = {"name": name, "parameters": {"type": "object", "properties": properties}}
        plain.append({"type": "function", "function": function})
    return plain


def _functions(tools: list[Any]) -> list[Any]:
    functions = [tool.get("function") or tool for tool in tools if isinstance(tool, dict)]
    return [each for each in functions if isinstance(each, dict)]


def _members(schema: dict[str, Any]) -> list[Any]:
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    return [schema["const"]] if "const" in schema else listed


def _type_of(value: Any) -> str:
    return next((name for kind, name in _TYPE_OF.items() if isinstance(value, kind)), "null")


def _decoded(text: str) -> Any:
    """The JSON or Python value that the text spells, or else the text."""
    with suppress(ValueError, RecursionError, BadRow):
        bare = text.strip()
        is_nested = bare.startswith(("[", "{"))
        value = nested(bare, "an argument") if is_nested else json.loads(_PYTHON_CONSTANTS.get(bare, bare))
        json.dumps(value, allow_nan=False)  # It raises for NaN and 1e999, which a row cannot hold.
        return value
    return text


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

"""Converts messages in the OpenAI, ShareGPT and similar formats to the format that chat templates take."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tt_ext.data.chat.reasoning import is_empty_answer
from tt_ext.data.io.values import Decimal, nested
from tt_ext.data.samples import LONGEST_ROW, TOO_LONG, BadRow

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response", "tool_response"),
}
_CALL_ROLES = ("function_call", "tool_call")
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_FIELDS = {
    "role",
    "from",
    "content",
    "value",
    "name",
    "tool_call_id",
    "tool_calls",
    "function_call",
    "weight",
    "loss",
    *_REASONING,
}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_CALL_FIELDS = ("name", "type", "index", "id", "call_id", "tool_call_id")
_LEADING_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)

UNREADABLE_CALL = (
    "have a function_call turn that is not JSON with a name and arguments, so it is trained as plain text. "
    "Correct it to train the template's own call syntax."
)
EMPTY_ANSWER = (
    "have an empty answer, which is not trained, since it would teach the model to stop at once. "
    "Fill it in, or remove it."
)


class Turn(NamedTuple):
    message: dict[str, Any]
    trained: bool


@dataclass
class Findings:
    """What parsing one row found that the user must be told."""

    warnings: list[str] = field(default_factory=list)
    unread_columns: list[str] = field(default_factory=list)


def turns_of(messages: Any, findings: Findings) -> list[Turn]:
    messages = nested(messages, "its messages")
    if isinstance(messages, Mapping) and is_message(messages):
        messages = [messages]
    if not isinstance(messages, list):
        raise BadRow(f"its messages are {quote(messages)}, but they must be a list")
    turns: list[Turn] = []
    for number, given in enumerate(messages, 1):
        turn, is_call = _read(given, f"message {number}", findings)
        # ms-swift and ShareGPT give each call a message of its own. A model writes them, and its text, in one turn.
        if is_call and turns and turns[-1].message["role"] == "assistant":
            turn = _one_turn(turns.pop(), turn)
        turns.append(turn)
    return [_unless_empty(turn, findings) for turn in turns]


def _one_turn(first: Turn, second: Turn) -> Turn:
    """A turn is trained whole or not at all, and a part that is marked as bad must not be."""
    message = second.message | first.message
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = "\n".join(
            text for turn in (first, second) if (text := turn.message.get(key, "")).strip()
        )
    message["tool_calls"] = [*first.message.get("tool_calls", ()), *second.message["tool_calls"]]
    return Turn(message, first.trained and second.trained)


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and any(str(key).strip().lower() in ("role", "from") for key in value)


def turn_of(given: Any, what: str, findings: Findings) -> Turn:
    return _unless_empty(_read(given, what, findings)[0], findings)


def _read(given: Any, what: str, findings: Findings) -> tuple[Turn, bool]:
    """The message, and whether its role says that it is a tool call."""
    if isinstance(given, str) and given.startswith("{"):
        given = nested(given, what)
    if not isinstance(given, Mapping):
        raise BadRow(f"{what} is {quote(given)}, but it must be an object with a role and content")
    fields = {key: value for key, value in normalise_keys(given).items() if value is not None}
    findings.unread_columns += [
        f"{key} (in a message)" for key in fields if key not in _FIELDS and not is_blank(fields[key])
    ]
    name = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if name not in _ROLE_OF:
        raise BadRow(f"{what} has the role {quote(name)}, which is none of: {', '.join(_ROLES)}")
    role, content = _ROLE_OF[name], fields.get("content", fields.get("value"))
    calls = _tool_calls(fields.get("tool_calls") or fields.get("function_call") or [], what, findings)
    reasoning = [fields[key] for key in _REASONING if fields.get(key)][:1]
    findings.unread_columns += [
        f"{key} (in a message)" for key in _REASONING if fields.get(key) and fields[key] not in reasoning
    ]
    if name in _CALL_ROLES and content and not calls:
        content, calls = _calls_in(content, what, findings)
    elif role == "tool" and isinstance(content, Mapping | list) and not is_text_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        thoughts = [part for part in content if isinstance(part, Mapping) and part.get("type") in _REASONING]
        reasoning += [part.get(part["type"]) or _part_text({**part, "type": "text"}) for part in thoughts]
        content = [part for part in content if part not in thoughts]
    if content is None and not calls and not reasoning:
        raise BadRow(f"{what} has no content")
    message: dict[str, Any] = {"role": role, "content": text_of("" if content is None else content, what)}
    message |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    if reasoning:
        message["reasoning_content"] = "".join(
            text_of(_part_text(each), f"{what}'s reasoning") for each in reasoning
        )
    if calls:
        message["tool_calls"] = calls
    # OpenAI marks an answer that is only context with `weight`, and ms-swift with `loss`.
    is_context = fields.get("weight") in (0, "0") or fields.get("loss") in (False, "false")
    return Turn(message, role == "assistant" and not is_context), name in _CALL_ROLES and bool(calls)


def _unless_empty(turn: Turn, findings: Findings) -> Turn:
    if turn.trained and is_empty(turn.message):
        findings.warnings.append(EMPTY_ANSWER)
        return turn._replace(trained=False)
    return turn


def is_empty(message: Mapping[str, Any]) -> bool:
    has_reasoning = bool(message.get("reasoning_content", "").strip())
    return is_empty_answer(message["content"]) and not has_reasoning and "tool_calls" not in message


def _calls_in(content: Any, what: str, findings: Findings) -> tuple[Any, list[dict[str, Any]]]:
    """ShareGPT writes a call as the JSON text of a turn, perhaps after reasoning. Returns the rest, and the calls."""
    thought, written = "", [content]
    if isinstance(content, str):
        thought = found[0] if (found := _LEADING_THOUGHT.match(content)) else ""
        body = content.removeprefix(thought)
        written = [body] if _TAGGED_CALL.sub("", body).strip() else _TAGGED_CALL.findall(body)
    try:
        return thought, [call for calls in written for call in _tool_calls(calls, what, findings)]
    except BadRow:
        findings.warnings.append(UNREADABLE_CALL)
        return content, []


def _tool_calls(given: Any, what: str, findings: Findings) -> list[dict[str, Any]]:
    calls = []
    for item in as_list(nested(given, f"{what}'s calls")):
        call = nested(item, f"{what}'s calls")
        outer = normalise_keys(call) if isinstance(call, Mapping) else {}
        inner = outer.pop("function", None) or {}
        fields = outer | normalise_keys(inner) if isinstance(inner, Mapping) else {}
        if not fields.get("name"):
            raise BadRow(f"{what} has a tool call with no function name")
        filled = [key for key in fields if key not in _CALL_FIELDS and not is_blank(fields[key])]
        source = next((key for key in _ARGUMENTS if key in filled), None)
        unread = [key for key in filled if source is None or fields[key] != fields[source]]
        if unread and all(fields.get(key) is None for key in _ARGUMENTS):
            # These keys may well be the arguments, and a call with none would teach the model to omit them.
            raise BadRow(
                f"{what} has a tool call with {quote(unread[0])} but no 'arguments'. Put its arguments there"
            )
        findings.unread_columns += [f"{key} (in a tool call)" for key in unread]
        # OpenAI stores the arguments as text; chat templates want the object.
        written = (fields[source] or {}) if source else {}
        function = {"name": fields["name"], "arguments": nested(written, f"{what}'s tool arguments")}
        identity = {"id": outer["id"]} if outer.get("id") else {}
        calls.append(identity | {"type": "function", "function": function})
    return calls


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        if len(value) > LONGEST_ROW:
            raise BadRow(f"{what} {TOO_LONG}")
        return str(value)
    if isinstance(value, Decimal):
        return value.text
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if isinstance(value, list):
        return _joined(value, what)
    if is_text_parts([value]):
        return text_of(_part_text(value), what)
    raise BadRow(f"{what} holds {quote(value)}, which is not text")


def _joined(parts: list[Any], what: str) -> str:
    """Typed parts are concatenated, as chat templates do. Bare strings have no such convention."""
    texts = [(text, isinstance(part, Mapping)) for part in parts if (text := text_of(_part_text(part), what))]
    for (left, left_is_typed), (right, right_is_typed) in itertools.pairwise(texts):
        if not (left_is_typed and right_is_typed) and not (left[-1].isspace() or right[0].isspace()):
            raise BadRow(
                f"{what} is a list whose items would run together: {quote(left)}, {quote(right)}. "
                "Join them into one string, with the separator that you want"
            )
    return "".join(text for text, _ in texts)


def is_text_parts(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in value)
        and all(_part_text(part) is not part for part in value)
    )


def _part_text(part: Any) -> Any:
    if not isinstance(part, Mapping) or (part.get("type") or "text") not in _TEXT_PARTS:
        return part
    return next((part[key] for key in ("text", "content", "value") if part.get(key) is not None), part)


def normalise_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Strips and lower-cases the keys."""
    plain: dict[str, Any] = {}
    for name, value in given.items():
        key = str(name).strip().lower()
        if isinstance(value, float) and value != value:
            value = None  # NaN is how pandas says that a value is missing.
        if key not in plain or (is_blank(plain[key]) and value is not None):
            plain[key] = value
        elif not is_blank(value) and value != plain[key]:
            raise BadRow(f"it has two values for {key!r}, under names that differ only in case or spaces")
    return plain


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def quote(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

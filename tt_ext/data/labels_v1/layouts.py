"""The row layouts of labels version 1."""

import json
from collections.abc import Mapping
from typing import Any

from tt_ext.data.io.json_rows import Decimal, JsonText, from_json
from tt_ext.data.samples import LONGEST_ROW, TOO_LONG, BadRow, Chat, Document, from_token_ids

Sample = Chat | str | Document
Row = Mapping[str, Any]

# Other names for our columns, as they come together in the usual layouts.
_LAYOUTS: list[dict[str, str]] = [
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "input", "completion": "output"},
    {"text": "text"},
    {"input_ids": "input_ids"},
]
_OPTIONAL = {
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "tools": ("tools",),
    "labels": ("labels",),
}
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLE_OF = {alias: role for role, aliases in _ROLES.items() for alias in aliases}


def parse(value: Any, columns: Mapping[str, str] | None) -> Sample:
    """With no `columns`, each row is detected for itself, so files of several layouts mix."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, JsonText):
        value = from_json(value, "the row")
    if not isinstance(value, Mapping):
        raise BadRow(f"it is {_quote(value)}, but a row must be an object with named columns")
    row = _by_plain_name(value)
    cells = {role: row.get(column) for role, column in (columns or _detect(row)).items()}
    for role, column in (columns or {}).items():
        if cells[role] is None and role not in _OPTIONAL:
            raise BadRow(f"it has no value in the column '{column}'. Its columns are: {', '.join(row)}")
    if "messages" in cells:
        return _chat(_turns(cells["messages"]), cells)
    if "completion" in cells:
        return _exchange(cells)
    if "text" in cells:
        return _text(cells["text"], "its text")
    return from_token_ids(cells["input_ids"], cells.get("labels"), row.get("attention_mask"))


def is_header(cells: list[str], columns: Mapping[str, str] | None) -> bool:
    names = {cell.strip().lower() for cell in cells}
    return any(names >= set(layout.values()) for layout in ([columns] if columns else _LAYOUTS))


def _by_plain_name(given: Mapping[Any, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, value in given.items():
        key = str(name).strip().lower()
        if plain.get(key) is None:
            plain[key] = value
        elif value is not None and value != plain[key]:
            raise BadRow(f"it has two values for '{key}', under names that differ only in case or spaces")
    return plain


def _detect(row: Row) -> dict[str, str]:
    for layout in _LAYOUTS:
        if all(row.get(column) is not None for column in layout.values()):
            spare = row.keys() - layout.values()
            return {
                role: name for role, names in _OPTIONAL.items() for name in names if name in spare
            } | layout
    for layout in _LAYOUTS:
        if row.keys() >= set(layout.values()):
            raise BadRow(f"'{next(name for name in layout.values() if row[name] is None)}' has no value")
    raise BadRow(
        f"its columns ({', '.join(row)}) match no known layout. Name them, for example "
        "dataset.columns.prompt=MY_QUESTION dataset.columns.completion=MY_ANSWER"
    )


def _exchange(cells: Row) -> Chat:
    prompt, completion = cells["prompt"], cells["completion"]
    if isinstance(prompt, list):
        before = [(message, False) for message, _ in _turns(prompt)]
    else:
        parts = [
            _text(prompt, "its prompt"),
            "" if cells.get("input") is None else _text(cells["input"], "its input"),
        ]
        before = [({"role": "user", "content": "\n\n".join(filter(None, parts))}, False)]
    if isinstance(completion, list):
        return _chat(before + _turns(completion), cells)
    return _chat([*before, ({"role": "assistant", "content": _text(completion, "its answer")}, True)], cells)


def _chat(turns: list[tuple[dict[str, Any], bool]], cells: Row) -> Chat:
    if cells.get("system") and not (turns and turns[0][0]["role"] == "system"):
        turns = [({"role": "system", "content": _text(cells["system"], "its system prompt")}, False), *turns]
    tools = _maybe_json(cells.get("tools") or None, "its tools")
    return Chat(
        [message for message, _ in turns],
        [trained for _, trained in turns],
        _as_list(tools) if tools else None,
    )


def _turns(messages: Any) -> list[tuple[dict[str, Any], bool]]:
    messages = _maybe_json(messages, "its messages")
    if not isinstance(messages, list):
        raise BadRow(f"its messages are {_quote(messages)}, but they must be a list")
    return [_turn(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _turn(given: Any, what: str) -> tuple[dict[str, Any], bool]:
    if not isinstance(given, Mapping):
        raise BadRow(f"{what} is {_quote(given)}, but it must be an object with a role and content")
    # Arrow gives every message every key, with null for those it never had.
    fields = {key: value for key, value in _by_plain_name(given).items() if value is not None}
    name = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if name not in _ROLE_OF:
        raise BadRow(f"{what} has the role {name!r}, which is none of: {', '.join(_ROLES)}")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or ([fields["function_call"]] if "function_call" in fields else None)
    if content is None and not calls:
        raise BadRow(f"{what} has no content")
    message: dict[str, Any] = {
        key: fields[key] for key in ("name", "tool_call_id", "reasoning_content") if key in fields
    }
    message |= {"role": _ROLE_OF[name], "content": _text("" if content is None else content, what)}
    if calls:
        message["tool_calls"] = [
            _tool_call(call, what) for call in _as_list(_maybe_json(calls, f"{what}'s calls"))
        ]
    return message, message["role"] == "assistant" and fields.get("weight") != 0


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise BadRow(f"{what} has a tool call with no function name")
    # OpenAI stores the arguments as text; chat templates want the object.
    arguments = _maybe_json(function.get("arguments") or {}, f"{what}'s tool arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        if len(value) > LONGEST_ROW:
            raise BadRow(f"{what} {TOO_LONG}")
        return value
    if isinstance(value, Decimal):
        return value.text
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if isinstance(value, list):
        return "".join(_text(_part_text(part), what) for part in value)
    raise BadRow(f"{what} holds {_quote(value)}, which is not text")


def _part_text(part: Any) -> Any:
    is_text = isinstance(part, Mapping) and part.get("type", "text") == "text"
    return part.get("text", part.get("content")) if is_text else part


def _maybe_json(value: Any, what: str) -> Any:
    return from_json(value, what) if isinstance(value, str) else value


def _quote(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."

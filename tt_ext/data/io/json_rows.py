"""Nested values: one row's JSON, a list in a table's cell, and rows that one JSON object wraps."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tt_ext.data.io.tables import scalar_as_json
from tt_ext.data.samples import DEEPEST_NESTING, BadRow


class JsonText(str):
    """A row's JSON, still unparsed, so that the workers share the parsing."""


class Cell(str):
    """A value from a CSV file or a spreadsheet, where a list can only be written as text."""


class Decimal(float):
    """A JSON number that keeps its original text, so that the answer 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> "Decimal":
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=Decimal)
TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"

_PYTHON_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*+|array\(|[\w.+-]+|\S""", re.DOTALL
)
_LONGEST_LITERAL = 2**19  # tokens. Python's parser takes about a kilobyte for each.


def from_json(text: str, what: str) -> Any:
    try:
        # Concatenated files have a byte-order mark at the start of each.
        value = _DECODER.decode(text.removeprefix("\ufeff"))
    except RecursionError as error:
        raise BadRow(f"{what} {TOO_DEEP}") from error
    except ValueError as error:
        raise BadRow(f"cannot read {what} as JSON: {error}") from error
    if text.count("[") + text.count("{") > DEEPEST_NESTING and _depth(value) > DEEPEST_NESTING:
        raise BadRow(f"{what} {TOO_DEEP}")
    return value


def nested(value: Any, what: str) -> Any:
    """A list or an object, which may come as text: JSON, or the Python form that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(value, what)
    except BadRow as not_json:
        try:
            return from_json(json.dumps(_from_python(value)), what)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise not_json from None


def _from_python(text: str) -> Any:
    """Also takes numpy's form of a list, which has no commas, or is wrapped as array([...], dtype=object)."""
    tokens: list[str] = []
    is_numpy = False
    for match in _PYTHON_TOKEN.finditer(text):
        token = match[0]
        if len(tokens) > _LONGEST_LITERAL:
            raise ValueError("too long")
        if tokens and tokens[-1] not in "[{(,:" and token[0] not in "]}),:":
            tokens.append(",")
            is_numpy = True
        if token == "array(":
            tokens.append("(")
            is_numpy = True
        elif token == "," or not token.startswith(","):  # Skips ", dtype=...".
            tokens.append(token)
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval("".join(tokens))
    # numpy arrays mean that the rows came through Arrow, which adds null keys and turns 4 into 4.0.
    return _as_before_arrow(value) if is_numpy else value


def _as_before_arrow(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_before_arrow(inner) for key, inner in value.items() if inner is not None}
    return [_as_before_arrow(inner) for inner in value] if isinstance(value, list) else scalar_as_json(value)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while containers := [x for x in level if isinstance(x, list | dict)]:
        level = [inner for x in containers for inner in (x.values() if isinstance(x, dict) else x)]
        depth += 1
    return depth


def wrapped_rows(
    whole: dict[str, Any],
    is_header: Callable[[list[str]], bool],
    is_prompt_header: Callable[[list[str]], bool],
    splits: Sequence[str],
) -> tuple[list[Any], list[str]] | None:
    """Returns the rows that a JSON object wraps, and the keys of its unread lists. None if it is itself a row."""
    values = list(whole.values())
    if not values:
        return None
    names, lines = whole.get("columns"), whole.get("data")
    if (
        _is_list_of(names, str)
        and _is_list_of(lines, list)
        and {*map(len, whole["data"])} == {len(whole["columns"])}
    ):
        return [
            dict(zip(whole["columns"], line, strict=True)) for line in whole["data"]
        ], []  # orient="split"
    if _is_list_of(values, dict) and all(v.keys() == values[0].keys() and "role" not in v for v in values):
        if (
            is_header(list(values[0]))
            or is_prompt_header(list(values[0]))
            or all(key.isdigit() for key in whole)
        ):
            return values, []  # orient="index"
        return [{name: column[key] for name, column in whole.items()} for key in values[0]], []  # the default
    if all(_is_list_of(v, str | list | int | float) and len(v) == len(values[0]) for v in values) and any(
        _is_list_of(v, str | list) for v in values
    ):
        return [dict(zip(whole, line, strict=True)) for line in zip(*values, strict=True)], []  # to_dict()
    lists = [key for key, v in whole.items() if _is_list_of(v, dict) and not v[0].keys() & {"role", "from"}]
    known = [key for key in lists if is_header(list(whole[key][0]))]
    if not lists or (is_header(list(whole)) and (not known or len(whole) > 1)):
        return None
    known = known or [key for key in lists if is_prompt_header(list(whole[key][0]))]
    if not known and is_prompt_header(list(whole)):
        return None
    chosen = next((split for split in splits if split in lists), (known or lists)[0])
    return whole[chosen], [key for key in lists if key != chosen]


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(inner, kind) for inner in value)

"""Plain values to the schema's dataclasses, with errors that name the key."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from tt_ext.errors import UserError, suggest

T = TypeVar("T")

_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a block of keys",
    list: "a list",
    types.NoneType: "null",
}


def build(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    fields = {field.name: field for field in dataclasses.fields(schema)}  # type: ignore[arg-type]
    hints = typing.get_type_hints(schema)
    checked = {}
    for name, value in values.items():
        if name not in fields:
            raise UserError(f"Unknown config key '{prefix}{name}'. {suggest(str(name), fields)}")
        hint = hints[name]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint) and isinstance(value, dict | None):
            checked[name] = build(hint, value or {}, f"{prefix}{name}.")
            continue
        check_type(prefix + name, value, hint)
        _check_range(prefix + name, value, fields[name].metadata)
        checked[name] = value
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise UserError(f"The config needs '{prefix}{name}'. Add it to the file, or pass {name}=...")
    return schema(**checked)


def check_type(key: str, value: Any, hint: Any) -> None:
    if not _fits(value, hint):
        raise UserError(f"{key} is {value!r}, but it must be {_describe(hint)}.")


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if isinstance(value, bool):
        return hint is bool
    return isinstance(value, (int, float) if hint is float else origin or hint)


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(_describe(option) for option in arguments)
    if origin is Literal:
        return " or ".join(str(option) for option in arguments)
    if origin is list:
        return f"a list, each item {_describe(arguments[0])}"
    return _KINDS.get(origin or hint, _KINDS[dict])


def _check_range(key: str, value: Any, bounds: Mapping[str, Any]) -> None:
    if not bounds or not isinstance(value, int | float):
        return
    if "above" in bounds:
        if not bounds["above"] < value < math.inf:
            raise UserError(
                f"{key} is {value}, but it must be a finite number above {bounds['above']}, or null."
            )
        return
    low, high = bounds["low"], bounds["high"]
    if not (low <= value and (high is None or value <= high)):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise UserError(f"{key} is {value}, but it must be {allowed}.")

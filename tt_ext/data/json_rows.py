"""One row's JSON, within the limits on nesting."""

import json
from typing import Any

from tt_ext.data.samples import DEEPEST_NESTING, BadRow


class JsonText(str):
    """A row that is left for a worker to parse."""


class Decimal(float):
    """Keeps its spelling, so that the answer 1.50 does not become 1.5."""

    text: str

    def __new__(cls, text: str) -> "Decimal":
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=Decimal)
TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"


def from_json(text: str, what: str) -> Any:
    try:
        # Files that were joined have a byte-order mark at the start of each.
        value = _DECODER.decode(text.removeprefix("\ufeff"))
    except RecursionError as error:
        raise BadRow(f"{what} {TOO_DEEP}") from error
    except ValueError as error:
        raise BadRow(f"cannot read {what} as JSON: {error}") from error
    if text.count("[") + text.count("{") > DEEPEST_NESTING and _depth(value) > DEEPEST_NESTING:
        raise BadRow(f"{what} {TOO_DEEP}")
    return value


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while containers := [x for x in level if isinstance(x, list | dict)]:
        level = [inner for x in containers for inner in (x.values() if isinstance(x, dict) else x)]
        depth += 1
    return depth

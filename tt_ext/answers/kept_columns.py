"""The columns that `generate` copies from a prompt's row to its answer's, such as an id."""

import json
import math
from collections.abc import Mapping
from typing import Any

from tt_ext.data.chat import layouts
from tt_ext.data.chat.messages import is_blank
from tt_ext.data.io.values import Decimal

_PREFIX = "source_"


def other_columns(value: Any, parsed: layouts.Parsed, columns: Mapping[str, str] | None) -> dict[str, Any]:
    """The cells of a row that are not in its messages, by the names that the source has."""
    columns, unread = columns or {}, parsed.findings.unread_columns
    # A `teacher_prompt` is never written, even as a part of a column.
    hidden = {"teacher_prompt", columns.get("teacher_prompt", "teacher_prompt").partition(".")[0]}
    references = (columns.get("reference"), *layouts.REFERENCES) if parsed.reference is not None else ()
    wanted = {
        part for name in (*unread, *filter(None, references)) for part in (name, name.partition(".")[0])
    }

    def is_kept(name: str, cell: Any) -> bool:
        if name in hidden:
            return False
        if is_blank(cell) or cell != cell:  # The second is NaN.
            return name not in layouts.RESERVED and name not in columns.values()
        return (name or "(no name)") in wanted

    return {name: cell for name, cell in layouts.plain_row(value).items() if is_kept(folded(name), cell)}


def with_safe_names(cells: Mapping[str, Any]) -> dict[str, str]:
    """The name to write each under. Training must not take one for a prompt, an answer, a label or a setting."""
    names, taken = {}, set(map(folded, cells))
    for name in cells:
        written = name
        while folded(written) in layouts.RESERVED or (written != name and folded(written) in taken):
            written = _PREFIX + written.strip()
        names[name] = written
        taken.add(folded(written))
    return names


def as_json(value: Any) -> str:
    """Strict JSON, in which a number keeps all of its digits. Raises `TypeError` for bytes."""
    if isinstance(value, Decimal):
        return value.text
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return json.dumps(
        None if isinstance(value, float) and not math.isfinite(value) else value, ensure_ascii=False
    )


def folded(name: Any) -> str:
    """A column's name as the readers compare it."""
    return str(name).strip().lower()

"""The values in a row, as JSON would hold them, whether they come from JSON, Arrow, a table's cell or Excel."""

import ast
import datetime
import decimal
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from tt_ext.data.samples import DEEPEST_NESTING, BadRow
from tt_ext.errors import UserError, first_line

TOO_DEEP = f"is nested more than {DEEPEST_NESTING} levels deep"
_PYTHON_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*dtype=[^)]*+|array\(|[\w.+-]+|\S""", re.DOTALL
)
_LONGEST_LITERAL = 2**19  # tokens. Python's parser takes about a kilobyte for each.
_FIXED_POINT = re.compile(r"0(?:\.(0+))?(%?)")  # number formats such as 0.00 and 0%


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
    return [_as_before_arrow(inner) for inner in value] if isinstance(value, list) else _scalar_as_json(value)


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


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        fields = [field for field in batch.schema if not _is_plain(field.type)]
        for row in batch.to_pylist():
            yield row | {field.name: _arrow_as_json(row[field.name], field.type) for field in fields}


def _scalar_as_json(value: Any) -> Any:
    """Undoes type inference, which turns 4 into 4.0 beside a float or a null, and date-like text into a date."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    return value


def _is_plain(kind: Any) -> bool:
    """True of text and token ids, which are most of the data and need no conversion."""
    if types.is_list(kind) or types.is_large_list(kind):
        return _is_plain(kind.value_type)
    return bool(types.is_integer(kind) or types.is_string(kind) or types.is_large_string(kind))


def _arrow_as_json(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if types.is_struct(kind):
        # Arrow gives each object the keys of all the others, as nulls. A tool call must not learn those.
        return {f.name: _arrow_as_json(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if types.is_map(kind):
        return {str(key): _arrow_as_json(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_arrow_as_json(inner, kind.value_type) for inner in value]
    if types.is_float32(kind):
        value = float(str(np.float32(value)))  # 0.1, not 0.10000000149
    return _scalar_as_json(value)


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Iterator[list[str]]]]:
    """The lines of each sheet, by its name, with hidden sheets last. They are read as they are needed."""
    import openpyxl  # Imported here, since it takes 0.2 s and only Excel files need it.

    try:
        with ExitStack() as stack:
            # openpyxl warns of the styles and extensions that it skips. Only the values matter here.
            with warnings.catch_warnings(action="ignore"):
                values, formulas = (
                    stack.enter_context(closing(openpyxl.load_workbook(path, read_only=True, data_only=flag)))
                    for flag in (True, False)
                )
            sheets = sorted(values.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
            yield {sheet.title: _sheet_lines(sheet, formulas[sheet.title]) for sheet in sheets}
    except (
        zipfile.BadZipFile,
        KeyError,
        ValueError,
        SyntaxError,
        openpyxl.utils.exceptions.InvalidFileException,
    ) as error:
        raise UserError(
            f"Cannot read {path}: {first_line(error)}. Save it again as .xlsx or .csv."
        ) from error


def _sheet_lines(values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs state a size that is too small, which would hide rows.
    for line, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        # pandas stores text that starts with "=" as a formula, which then has no value.
        yield [
            _cell_text(cell if cell.value is not None or cell.data_type == "str" else formula)
            for cell, formula in zip(line, written, strict=True)
        ]


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and (shown := _FIXED_POINT.fullmatch(cell.number_format)):
        return f"{value:.{len(shown[1] or '')}{shown[2] or 'f'}}"
    return str(_scalar_as_json(value)).replace("_x000D_", "\r")  # the format's spelling of a carriage return

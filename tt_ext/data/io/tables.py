"""The values of Parquet and Arrow rows as JSON would hold them, and of Excel cells as CSV would."""

import datetime
import decimal
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from tt_ext.errors import UserError, first_line


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        fields = [field for field in batch.schema if not _is_plain(field.type)]
        for row in batch.to_pylist():
            yield row | {field.name: _as_json(row[field.name], field.type) for field in fields}


def scalar_as_json(value: Any) -> Any:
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


def _as_json(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, pyarrow.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if types.is_struct(kind):
        # Arrow gives each object the keys of all the others, as nulls. A tool call must not learn those.
        return {f.name: _as_json(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if types.is_map(kind):
        return {str(key): _as_json(inner, kind.item_type) for key, inner in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_json(inner, kind.value_type) for inner in value]
    if types.is_float32(kind):
        value = float(str(np.float32(value)))  # 0.1, not 0.10000000149
    return scalar_as_json(value)


_FIXED_POINT = re.compile(r"0(?:\.(0+))?(%?)")  # number formats such as 0.00 and 0%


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
            yield {sheet.title: _lines(sheet, formulas[sheet.title]) for sheet in sheets}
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


def _lines(values: Any, formulas: Any) -> Iterator[list[str]]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs state a size that is too small, which would hide rows.
    for line, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        # pandas stores text that starts with "=" as a formula, which then has no value.
        yield [
            _text(cell if cell.value is not None or cell.data_type == "str" else formula)
            for cell, formula in zip(line, written, strict=True)
        ]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and (shown := _FIXED_POINT.fullmatch(cell.number_format)):
        return f"{value:.{len(shown[1] or '')}{shown[2] or 'f'}}"
    return str(scalar_as_json(value)).replace("_x000D_", "\r")  # the format's spelling of a carriage return

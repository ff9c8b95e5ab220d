"""The cells of an Excel workbook, as the text that a CSV file of it would hold."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tt_ext.data.io.arrow_rows import scalar_as_json
from tt_ext.errors import UserError, first_line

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

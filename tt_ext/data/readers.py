"""Rows from a data file, one at a time, so that its size does not matter."""

import csv
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from tt_ext.data.json_rows import TOO_DEEP, JsonText
from tt_ext.data.samples import LONGEST_ROW, TOO_LONG, BadRow
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.console import say
from tt_ext.runtime.text_files import detect_encoding, first_undecodable_line, open_bytes, open_text

Rows = Iterator[tuple[int, Any]]
"""Each row's number, from 1, and its value: a `BadRow` if it is broken but the next can still be read."""

_SEPARATORS = re.compile(r"[\s,]*")
_BLOCK = 1 << 20
_MOST_TITLE_ROWS = 20
_DELIMITERS = ",\t;|"


@dataclass(frozen=True)
class Reading:
    is_header: Callable[[list[str]], bool]
    encoding: str | None = None  # detected unless set


def kind_of(path: Path) -> str | None:
    """The suffix that decides how a file is read, or None if we cannot read it."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else None


def read_rows(path: Path, reading: Reading) -> Rows:
    kind = kind_of(path)
    if kind is None:
        raise UserError(f"Cannot tell the format of {path}. Name it with one of: {', '.join(_SUFFIXES)}.")
    way_out = "Save it as UTF-8, or name its encoding, as in dataset.encoding=cp1251."
    try:
        if kind == ".parquet":
            yield from _parquet(path)
            return
        encoding = reading.encoding or detect_encoding(path, way_out)
        with open_text(path, encoding) as file:
            yield from _TEXT_READERS[kind](path, file, reading)
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {first_undecodable_line(path, encoding)}: not {encoding}. {way_out}"
        ) from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or export it again.") from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise UserError(f"{path}, line {number}: it {TOO_LONG}. Split it into several rows.")
        yield line


def _text(path: Path, file: TextIO, _reading: Reading) -> Rows:
    return ((n, {"text": line.rstrip("\n")}) for n, line in enumerate(_lines(path, file), 1) if line.strip())


def _json(path: Path, file: TextIO, _reading: Reading) -> Rows:
    """An array or a row per line, by content: people name either .json or .jsonl."""
    start = file.read(_BLOCK).lstrip()
    if start.startswith("["):
        return _json_values(path, file, start[1:], in_array=True)
    if start.partition("\n")[0].strip() == "{":
        return _json_values(path, file, start, in_array=False)
    return ((n, JsonText(line)) for n, line in enumerate(_lines(path, file), 1) if line.strip())


def _json_values(path: Path, file: TextIO, text: str, in_array: bool) -> Rows:
    decoder, at, number = json.JSONDecoder(), 0, 1
    while True:
        at = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        if in_array and text.startswith("]", at):
            if (text[at + 1 :] + file.read(_BLOCK)).strip():
                raise UserError(
                    f"{path}: text follows the JSON array. Write one array, or one object a line."
                )
            return
        try:
            _, end = decoder.raw_decode(text, at)
        except RecursionError as error:
            raise UserError(f"{path}, row {number}: it {TOO_DEEP}. Flatten it.") from error
        except ValueError as error:
            # Most often the row only runs past what has been read.
            held, fault = len(text) - at, getattr(error, "msg", first_line(error))
            is_cut = fault.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 10
            if is_cut and held > LONGEST_ROW:
                raise UserError(
                    f"{path}, row {number}: it {TOO_LONG}. Split it into several rows."
                ) from error
            if more := file.read(max(_BLOCK, held)) if is_cut else "":
                text, at = text[at:] + more, 0
                continue
            if not held and not in_array:
                return
            cause = f"not valid JSON ({fault})" if held else "the file ends inside its array"
            raise UserError(f"{path}, row {number}: {cause}. Fix it, or export the file again.") from error
        yield number, JsonText(text[at:end])
        at, number = end, number + 1


def _table(path: Path, file: TextIO, reading: Reading) -> Rows:
    """Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(LONGEST_ROW)
    above, delimiter, header = _find_header(
        list(itertools.islice(_lines(path, file), _MOST_TITLE_ROWS)), reading
    )
    if above:
        say(f"Data: the header of {path} is on line {above + 1}; what stands above it is not read.")
    names = [name for cell in header if (name := cell.strip().lower())]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}, row {above + 1}: two columns are named '{twice[0]}'. Rename one.")
    while header and not header[-1].strip():
        header.pop()
    lines, number = itertools.islice(_lines(path, file), above + 1, None), above + 1
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, strict=True), above + 2):
            if not "".join(cells).strip() or cells[: len(header)] == header:
                continue  # Files that were joined repeat the header.
            if len(cells) < len(header) or any(cells[len(header) :]):
                counts = f"it has {len(cells)} cells under {len(header)} columns"
                yield (
                    number,
                    BadRow(f"{counts}. Put quotes around text that holds {delimiter!r} or a line break"),
                )
            else:
                yield number, {name: cell or None for name, cell in zip(header, cells, strict=False)}
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. Check its quotes.") from error


def _find_header(lines: list[str], reading: Reading) -> tuple[int, str, list[str]]:
    """How many lines stand above it, its delimiter and its cells. If no line names our columns: the first."""
    candidates = [
        (above, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for above, line in enumerate(lines)
        if line.strip()
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    return next(
        (c for c in candidates if reading.is_header(c[2])), candidates[0] if candidates else (0, ",", [])
    )


def _parquet(path: Path) -> Rows:
    with open_bytes(path) as stream, pyarrow.parquet.ParquetFile(stream) as file:
        yield from enumerate((row for rows in file.iter_batches(256) for row in rows.to_pylist()), 1)


_TEXT_READERS = {
    ".jsonl": _json,
    ".json": _json,
    ".ndjson": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _text,
}
_SUFFIXES = (*_TEXT_READERS, ".parquet")

"""Rows from a data file, one at a time, so that memory does not grow with the file."""

import codecs
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from tt_ext.data.io.values import TOO_DEEP, Cell, JsonText, arrow_rows, from_json, open_sheets, wrapped_rows
from tt_ext.data.samples import LONGEST_ROW, TOO_LONG, BadRow
from tt_ext.errors import UserError, first_line
from tt_ext.runtime.text_files import (
    COMPRESSED_SUFFIXES,
    READ_ERRORS,
    detect_encoding,
    first_undecodable_line,
    open_bytes,
    open_text,
)

Rows = Iterator[tuple[int, Any]]
"""Yields each row's number, from 1, and its value.

The value is a `BadRow` if the row is broken but the next can still be read. It may also be a `Note`.
"""

_SEPARATORS = re.compile(r"[\s,]*")
_BLOCK = 1 << 20
_MAX_TITLE_ROWS = 20
_DELIMITERS = ",\t;|"
_LONGEST_WRAPPER = 2**28  # characters. An object that wraps all the rows is read whole.
_HOLDS_ROWS = re.compile(r'"\s*:\s*(\[\s*[\[{"]|\{\s*")')


class Note(str):
    """Tells the user how a file is read, or what of it is not. It is cached with the tokens, so every run logs it."""


@dataclass(frozen=True)
class ReadOptions:
    is_header: Callable[[list[str]], bool]
    encoding: str | None = None  # detected unless set
    splits: Sequence[str] = ("train",)  # of a source that has several, the first of these is read
    # A lone "Question" may be a title, so such a header counts only where `is_header` finds none.
    is_prompt_header: Callable[[list[str]], bool] = lambda cells: False


def kind_of(path: Path) -> str | None:
    """The suffix that decides how a file is read, or None if we cannot read it."""
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix
    return suffix if suffix in _SUFFIXES else None


def read_rows(path: Path, options: ReadOptions) -> Rows:
    kind = kind_of(path)
    if kind is None:
        raise UserError(f"Cannot tell the format of {path}. Name it with one of: {', '.join(_SUFFIXES)}.")
    hint = "Save it as UTF-8, or name its encoding, as in dataset.encoding=cp1251."
    try:
        if kind in _BINARY_READERS:
            yield from _BINARY_READERS[kind](path, options)
            return
        encoding = options.encoding or detect_encoding(path, hint)
        if codecs.lookup(encoding).name not in ("utf-8", "utf-8-sig"):
            yield 0, Note(f"{path} is read as {encoding}.")
        keeps_line_ends = _TEXT_READERS[kind] is _table
        with open_text(path, encoding, "" if keeps_line_ends else None) as file:
            yield from _TEXT_READERS[kind](path, file, options)
    except UnicodeError as error:
        raise UserError(
            f"{path}, line {first_undecodable_line(path, encoding)}: not {encoding}. {hint}"
        ) from error
    except (*READ_ERRORS, pyarrow.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or export it again.") from error


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise UserError(f"{path}, line {number}: it {TOO_LONG}. Split it into several rows.")
        yield line


def _text(path: Path, file: TextIO, _options: ReadOptions) -> Rows:
    return ((n, {"text": line.rstrip("\n")}) for n, line in enumerate(_lines(path, file), 1) if line.strip())


def _json(path: Path, file: TextIO, options: ReadOptions) -> Rows:
    """Reads an array, JSON lines or an object that wraps rows. The content decides, as suffixes are often wrong."""
    whole = _only_object(file)
    if whole and (found := wrapped_rows(whole, options.is_header, options.is_prompt_header, options.splits)):
        rows, others = found
        notes = [(0, Note(f"the list {key!r} in {path} is not read.")) for key in others]
        return itertools.chain(notes, enumerate(rows, 1))
    file.seek(0)
    start = file.read(_BLOCK).lstrip()
    if start.startswith("["):
        return _json_values(path, file, start[1:], in_array=True)
    if start.partition("\n")[0].strip() == "{":
        return _json_values(path, file, start, in_array=False)
    return ((n, JsonText(line)) for n, line in enumerate(_lines(path, file), 1) if line.strip())


def _only_object(file: TextIO) -> dict[str, Any] | None:
    """The file's content, if that is a single JSON object with lists or objects in it."""
    text = file.read(_BLOCK).lstrip()
    if not text.startswith("{") or not _HOLDS_ROWS.search(text) or re.search(r"\}\s*\n\{", text):
        return None
    try:
        whole: dict[str, Any] = from_json(text + file.read(_LONGEST_WRAPPER), "the file")
    except BadRow:
        return None  # It is then read row by row, which can say where the error is.
    return whole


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
            # Usually the row is valid, and only continues beyond the text read so far.
            buffered, reason = len(text) - at, getattr(error, "msg", first_line(error))
            is_incomplete = reason.startswith("Unterminated") or getattr(error, "pos", 0) > len(text) - 10
            if is_incomplete and buffered > LONGEST_ROW:
                raise UserError(
                    f"{path}, row {number}: it {TOO_LONG}. Split it into several rows."
                ) from error
            if more := file.read(max(_BLOCK, buffered)) if is_incomplete else "":
                text, at = text[at:] + more, 0
                continue
            if not buffered and not in_array:
                return
            cause = f"not valid JSON ({reason})" if buffered else "the file ends inside its array"
            raise UserError(f"{path}, row {number}: {cause}. Fix it, or export the file again.") from error
        yield number, JsonText(text[at:end])
        at, number = end, number + 1


def _table(path: Path, file: TextIO, options: ReadOptions) -> Rows:
    """Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(LONGEST_ROW)
    above, delimiter, header = _find_header(
        list(itertools.islice(_lines(path, file), _MAX_TITLE_ROWS)), options
    )
    lines: Iterator[str] = itertools.islice(_lines(path, file), above, None)
    # If rows end in CRLF, so do the lines inside a cell. Any other carriage return is the user's text.
    line_end = re.search(r"\r\n|\r|$", next(lines, ""))[0] or "\n"  # type: ignore[index]
    lines = (line.replace(line_end, "\n") for line in lines)
    hint = f"Put quotes around text that holds {delimiter!r} or a line break"
    # A header such as "question, answer" shows that the space belongs to the separator.
    is_spaced = len(header) > 1 and all(name[:1] == " " for name in header[1:])
    records = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)
    return _under_header(path, header, above, records, hint, options)


def _workbook(path: Path, options: ReadOptions) -> Rows:
    """Reads one sheet: that with the split's name, or else the first that has a known header."""
    with open_sheets(path) as sheets:
        tops = {name: list(itertools.islice(lines, _MAX_TITLE_ROWS)) for name, lines in sheets.items()}
        filled = [(name, n) for name, top in tops.items() for n, cells in enumerate(top) if any(cells)]
        headers = (
            [(name, n) for name, n in filled if options.is_header(tops[name][n])]
            or [(name, n) for name, n in filled if options.is_prompt_header(tops[name][n])]
            or filled
        )
        if not headers:
            return
        named = (found for split in options.splits for found in headers if found[0].lower() == split)
        name, above = next(named, headers[0])
        for other in dict.fromkeys(other for other, _ in filled if other != name):
            yield (
                0,
                Note(
                    f"the sheet {other!r} of {path} is not read, only {name!r}. Save each as a file to use both."
                ),
            )
        header, lines = tops[name][above], itertools.chain(tops[name][above + 1 :], sheets[name])
        padded = (cells + [""] * (len(header) - len(cells)) for cells in lines)
        yield from _under_header(path, header, above, padded, "Give each column a name", options)


def _under_header(
    path: Path, header: list[str], above: int, records: Iterable[list[str]], hint: str, options: ReadOptions
) -> Rows:
    if above:
        yield 0, Note(f"the header of {path} is on line {above + 1}; the lines above it are not read.")
    names = [name for cell in header if (name := cell.strip().lower())]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path}, row {above + 1}: two columns are named {twice[0]!r}. Rename one.")
    while header and not header[-1].strip():
        header.pop()
    repeated = [name.lstrip() for name in header]
    number = above + 1
    try:
        for number, cells in enumerate(records, above + 2):
            if not "".join(cells).strip() or cells[: len(header)] in (header, repeated):
                continue  # Concatenated files repeat the header.
            if len(cells) < len(header) or any(cells[len(header) :]):
                yield number, BadRow(f"it has {len(cells)} cells under {len(header)} columns. {hint}")
            else:
                yield number, {name: Cell(cell) for name, cell in zip(header, cells, strict=False)}
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}. Check its quotes.") from error


def _find_header(lines: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """Returns the header's line index, delimiter and cells. If no line names known columns, takes the first."""
    candidates = [
        (above, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for above, line in enumerate(lines)
        if line.strip()
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True)
    ]
    known = (
        c for is_known in (options.is_header, options.is_prompt_header) for c in candidates if is_known(c[2])
    )
    return next(known, candidates[0] if candidates else (0, ",", []))


def _parquet(path: Path, _options: ReadOptions) -> Rows:
    with open_bytes(path) as stream, pyarrow.parquet.ParquetFile(stream) as file:
        yield from enumerate(arrow_rows(file.iter_batches(256)), 1)


def _arrow(path: Path, _options: ReadOptions) -> Rows:
    """Arrow has two formats under one suffix: datasets writes the stream, pandas the file."""
    with open_bytes(path) as stream:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_file:
            file = pyarrow.ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
        slices = (batch.slice(at, 256) for batch in batches for at in range(0, len(batch), 256))
        yield from enumerate(arrow_rows(slices), 1)


_TEXT_READERS = {
    ".jsonl": _json,
    ".json": _json,
    ".ndjson": _json,
    ".csv": _table,
    ".tsv": _table,
    ".txt": _text,
}
_BINARY_READERS = {".parquet": _parquet, ".arrow": _arrow, ".feather": _arrow, ".xlsx": _workbook}
_SUFFIXES = (*_TEXT_READERS, *_BINARY_READERS)

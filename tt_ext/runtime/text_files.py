"""Opens a text file as people save them: any Unicode form or Windows-1252, any line ends, gzipped or not."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

from tt_ext.errors import UserError
from tt_ext.runtime.console import say

_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_LETTER = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}"
# Western text has few accented letters in a row; Cyrillic, Greek and Asian code pages have little else.
_NOT_WINDOWS_1252 = re.compile(_UTF8_LETTER + rb"|[\x81\x8d\x8f\x90\x9d]|[\xa1-\xff]{4}")


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"
    opened: Any = gzip.open(path) if is_gzip else path.open("rb")  # noqa: SIM115
    return opened


def open_text(path: Path, encoding: str) -> TextIO:
    """A byte-order mark is passed over, and every line end reads as a line feed."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(open_bytes(path), encoding)  # type: ignore[arg-type]


def detect_encoding(path: Path, way_out: str = "Save it as UTF-8.") -> str:
    with open_bytes(path) as file:
        start = file.read(4096)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    if start.count(0) > len(start) // 4:
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    line = first_undecodable_line(path, "utf-8")
    if line is None:
        return "utf-8"
    if any(_NOT_WINDOWS_1252.search(block) for block in _blocks(path)):
        raise UserError(f"{path}, line {line}: not UTF-8, and the file is not Windows-1252 either. {way_out}")
    say(f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252.")
    return "cp1252"


def first_undecodable_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(error.encoding, "replace").count("\n")
    return None


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")

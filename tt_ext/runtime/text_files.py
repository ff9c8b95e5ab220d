"""Opens text files in the usual forms: Unicode or Windows-1252, any line ends, compressed or not."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TextIO

import charset_normalizer

from tt_ext.errors import UserError
from tt_ext.runtime.logging import logger

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)

_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_BLOCK, _SAMPLE_BLOCKS = 1 << 16, 32
# utf_32 and utf_16 match only a byte-order mark.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
# For a file that is full of zero bytes. Otherwise any file of even length would match them.
_WIDE_ENCODINGS = ["utf_32", "utf_16", "utf_16_le", "utf_16_be"]
# Almost any bytes decode as Windows-1252, so it would garble these in silence: UTF-8 sequences beside a stray byte,
# and four high bytes in a row, as in Cyrillic text.
_NOT_WINDOWS_1252 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xa1-\xff]{4}")
# Matches up to the last offset that is a character boundary in all of UTF-8, UTF-16 and UTF-32.
_WHOLE_CHARACTERS = re.compile(rb"(?:....)*..[^\xd8-\xdb][\x00-\x7f]", re.DOTALL)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
    return opener(path) if opener else path.open("rb")


def open_text(path: Path, encoding: str, newline: str | None = None) -> TextIO:
    """Skips a byte-order mark. Every line end reads as a line feed, unless `newline` is set."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(open_bytes(path), encoding, newline=newline)  # type: ignore[arg-type]


def detect_encoding(path: Path, hint: str = "Save it as UTF-8.") -> str:
    sample = _sample(path)
    candidates = _WIDE_ENCODINGS if 4 * sample[:4096].count(0) > len(sample[:4096]) else _ENCODINGS
    # Its scores take code and symbols for a wrong decoding, so they neither reject a match nor rank them.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    # Garbled text takes more bytes in UTF-8.
    match = min(matches, key=lambda match: len(match.output()), default=None)
    if match is not None and match.encoding != "cp1252":
        return codecs.lookup(match.encoding).name
    line = first_undecodable_line(path, "utf-8") or 1
    if match is None or _NOT_WINDOWS_1252.search(sample):
        raise UserError(f"{path}, line {line}: not UTF-8, and the file is not Windows-1252 either. {hint}")
    example = re.findall(r".{0,20}[^\x00-\x7f].{0,20}", str(match))[0]
    logger.warning(
        f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252, as in {example!r}. "
        f"If that looks wrong: {hint}"
    )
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


def _sample(path: Path) -> bytes:
    """The first blocks that are not plain ASCII, which fits several encodings."""
    blocks = (block for block in _blocks(path) if not block.isascii() or b"\0" in block[:2])
    sample = b"".join(itertools.islice(blocks, _SAMPLE_BLOCKS))
    whole = _WHOLE_CHARACTERS.match(sample) if len(sample) == _SAMPLE_BLOCKS * _BLOCK else None
    return whole[0] if whole else sample


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(lambda: file.read(_BLOCK), b"")

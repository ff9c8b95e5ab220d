"""Tokenised documents on disk, memory-mapped, so that ranks share one copy."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tt_ext.data.samples import Document
from tt_ext.utils.files import read_json, write_json

VERSION = 4  # Part of the cache key: increase it when a code change alters the stored files.

_FILES = {"tokens": np.int32, "supervised": np.bool_, "index": np.int64}
_MAX_COLUMN_NAMES = 100


# Each field of `Counts`, and its key in store.json and run.json.
_STORED_COUNTS = {
    "rows": "rows",
    "chats": "chats",
    "truncated": "cut",
    "split": "split",
    "too_long": "too_long",
    "unsupervised": "unsupervised",
    "bad": "bad",
    "marked_bad": "marked_bad",
    "supervised_tokens": "supervised_tokens",
    "first_bad": "first_bad",
    "warnings": "warnings",
    "unread_columns": "unread_columns",
    "notes": "notes",
}


@dataclass
class Counts:
    """What became of the rows."""

    rows: int = 0
    chats: int = 0
    truncated: int = 0  # at max_seq_len
    split: int = 0  # rows that became several documents
    too_long: int = 0  # rows dropped for their length
    unsupervised: int = 0  # rows dropped for having no supervised token
    bad: int = 0  # rows that could not be read, and were skipped
    marked_bad: int = 0  # rows left out because their `label` column is false
    supervised_tokens: int = 0
    first_bad: str = ""
    warnings: dict[str, dict[str, Any]] = field(default_factory=dict)  # warning -> row count and first row
    unread_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about content that is not read, such as other sheets

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key in _STORED_COUNTS.items()}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Counts":
        return cls(**{name: record[key] for name, key in _STORED_COUNTS.items()})

    def add_unread_columns(self, names: Sequence[str]) -> None:
        if names:
            self.unread_columns = list(dict.fromkeys([*self.unread_columns, *names]))[:_MAX_COLUMN_NAMES]

    def add_warning(self, sentence: str, rows: int, first: str) -> None:
        self.warnings.setdefault(sentence, {"rows": 0, "first": first})["rows"] += rows

    def __add__(self, other: "Counts") -> "Counts":
        total = Counts(first_bad=self.first_bad or other.first_bad, notes=self.notes + other.notes)
        total.add_unread_columns(self.unread_columns + other.unread_columns)
        for name, value in vars(self).items():
            if isinstance(value, int):
                setattr(total, name, value + getattr(other, name))
        for sentence, seen in (*self.warnings.items(), *other.warnings.items()):
            total.add_warning(sentence, **seen)
        return total


@dataclass(frozen=True)
class Chunk:
    """Consecutive documents, ready to append."""

    tokens: np.ndarray
    supervised: np.ndarray
    # [documents, 4]: the length, the part's number, the row's number and a hash of the row's tokens
    index: np.ndarray
    counts: Counts


def write_store(folder: Path, parts: Sequence[str], chunks: Iterable[Chunk]) -> None:
    counts, lowest, highest = Counts(), 0, 0
    digests = [xxhash.xxh3_128() for _ in _FILES]
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _FILES}
        for chunk in chunks:
            for name, dtype in _FILES.items():
                files[name].write(getattr(chunk, name).astype(dtype).tobytes())
            for digest, values in zip(
                digests, (chunk.tokens, chunk.supervised, chunk.index[:, 0]), strict=True
            ):
                digest.update(values.tobytes())
            counts += chunk.counts
            lowest, highest = int(chunk.tokens.min(initial=lowest)), int(chunk.tokens.max(initial=highest))
    summary = {
        "format_version": VERSION,
        "parts": list(parts),
        "counts": counts.to_json(),
        "id_range": [lowest, highest],
        "digest": xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in digests)),
        "bytes": {name: (folder / f"{name}.bin").stat().st_size for name in _FILES},
    }
    write_json(folder / "store.json", summary)
    (folder / "checksum").write_text(_checksum(folder))


def is_intact(folder: Path) -> bool:
    """False if any byte has changed, or a file is missing."""
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _checksum(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for name in ("store.json", *(f"{name}.bin" for name in _FILES)):
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()


class TokenStore:
    def __init__(self, folder: Path) -> None:
        summary = read_json(folder / "store.json")
        self.parts: list[str] = summary["parts"]
        self.counts = Counts.from_json(summary["counts"])
        self.id_range: list[int] = summary["id_range"]
        self.digest: str = summary["digest"]  # covers only tokens and labels, not file names
        self.tokens, self._supervised, index = (
            np.memmap(folder / f"{name}.bin", dtype, "r") if summary["bytes"][name] else np.empty(0, dtype)
            for name, dtype in _FILES.items()
        )
        self._index = index.reshape(-1, 4)
        self.row_hashes = self._index[:, 3]
        self.lengths = np.array(self._index[:, 0])
        self._ends = self.lengths.cumsum()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Document:
        length, part, row, _ = self._index[number]
        span = slice(self._ends[number] - length, self._ends[number])
        origin = f"{self.parts[part]}, row {row}"
        return Document(np.array(self.tokens[span]), np.array(self._supervised[span]), origin)

    def row_starts(self) -> np.ndarray:
        """A mask that is True for the first document of each row."""
        return np.asarray(np.diff(self._index[:, 1:3], axis=0, prepend=-1).any(axis=1))

    def holder_of(self, position: int) -> Document:
        """The document that holds `tokens[position]`."""
        return self[int(np.searchsorted(self._ends, position, side="right"))]

"""Tokenised documents on disk, memory-mapped, so that ranks share one copy."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tt_ext.data.samples import Document, answer_spans, common_prefix_length, document
from tt_ext.runtime.files import checksum, read_json, write_json

VERSION = 7  # Part of the cache key: increase it when a code change alters the stored files.

_INDEX = np.dtype(
    [
        ("length", np.int64),
        ("part", np.int64),
        ("row", np.int64),
        ("supervised", np.int64),  # 0 only for a prompt
        ("teacher_length", np.int64),  # 0 if there is no `teacher_view`
        ("prefix_length", np.int64),  # how much of that view other rows with the same teacher prompt share
        ("prefix_hash", np.int64),
        ("row_hash", np.int64),  # of the tokens of all the row's documents
        ("teacher", np.int64),  # its teacher's place in the store's `teacher_ids`
    ]
)
# Every row of the source, even one that gives no document. Its hash is of what the source holds, not of tokens.
_ROWS = np.dtype([("part", np.int64), ("row", np.int64), ("content_hash", np.uint64)])
# A generation prompt that is not just the tokens before the last answer: how many of the document's tokens it
# begins with, and how many tokens of `prompt_endings` follow. Each document has two entries, the second for its view.
_PROMPTS = np.dtype([("shared", np.int32), ("ending", np.int32)])
_FILES: dict[str, Any] = {
    "rows": _ROWS,
    "tokens": np.int32,
    "supervised": np.bool_,
    "index": _INDEX,
    "teacher_tokens": np.int32,
    "teacher_supervised": np.bool_,
    "prompts": _PROMPTS,
    "prompt_endings": np.int32,
}
# Rows may differ in the last tokens of a shared prefix. Rounding its length down gives them the same hash.
_PREFIX_GRANULARITY = 8
_MAX_COLUMN_NAMES = 100


# Each field of `Counts`, and its key in store.json and run.json.
_STORED_COUNTS = {
    "rows": "rows",
    "chats": "chats",
    "truncated": "cut",
    "split": "split",
    "too_long": "too_long",
    "unsupervised": "unsupervised",
    "prompts": "prompts",
    "unpaired_answers": "unpaired_answers",
    "over_teacher_limit": "over_teacher_limit",
    "bad": "bad",
    "marked_bad": "marked_bad",
    "supervised_tokens": "supervised_tokens",
    "lost_tokens": "lost_tokens",
    "longest": "longest",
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
    prompts: int = 0  # rows with no answer
    unpaired_answers: int = 0  # left out, because the teacher's rendering does not hold them
    over_teacher_limit: int = 0  # rows truncated, split or dropped for the teacher's context
    bad: int = 0  # rows that could not be read, and were skipped
    marked_bad: int = 0  # rows left out because their `label` column is false
    supervised_tokens: int = 0
    lost_tokens: int = 0  # supervised ones, of the rows that are truncated or dropped for their length
    longest: int = 0  # the tokens of the longest document that lost any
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
        total.longest = max(self.longest, other.longest)
        for sentence, seen in (*self.warnings.items(), *other.warnings.items()):
            total.add_warning(sentence, **seen)
        return total


def index_entry(
    doc: Document, part: int, row: int, row_hash: int, teacher_prefix: Sequence[int], teacher: int
) -> tuple[int, ...]:
    """In the order of `_INDEX`."""
    entry = (len(doc.tokens), part, row, int(doc.supervised.sum()))
    if (view := doc.teacher_view) is None:
        return (*entry, 0, 0, 0, row_hash, teacher)
    shared = common_prefix_length(view.tokens, teacher_prefix)
    shared -= shared % _PREFIX_GRANULARITY
    prefix_hash = xxhash.xxh3_64_intdigest(view.tokens[:shared].tobytes()) >> 1  # fits int64
    return (*entry, len(view.tokens), shared, prefix_hash, row_hash, teacher)


@dataclass(frozen=True)
class Chunk:
    """Consecutive documents, ready to append. It has an array for each of `_FILES`."""

    tokens: np.ndarray
    supervised: np.ndarray
    index: np.ndarray
    teacher_tokens: np.ndarray
    teacher_supervised: np.ndarray
    prompts: np.ndarray
    prompt_endings: np.ndarray
    rows: np.ndarray
    counts: Counts

    @classmethod
    def of(
        cls,
        documents: list[Document],
        index: list[tuple[int, ...]],
        counts: Counts,
        rows: Sequence[tuple[int, int, int]] = (),
    ) -> "Chunk":
        views = [doc.teacher_view for doc in documents if doc.teacher_view is not None]
        entries, source_rows = np.array(index, dtype=_INDEX), np.array(list(rows), dtype=_ROWS)
        return cls(
            *_joined(documents), entries, *_joined(views), *_joined_prompts(documents), source_rows, counts
        )


def _joined_prompts(documents: list[Document]) -> tuple[np.ndarray, np.ndarray]:
    entries, endings = [], [np.empty(0, dtype=np.int32)]
    for doc in (view for each in documents for view in (each, each.teacher_view)):
        if doc is None or not doc.prompts:
            entries.append((0, 0))
            continue
        prompt = doc.prompt
        shared = common_prefix_length(prompt, doc.tokens)
        entries.append((shared, len(prompt) - shared))
        endings.append(prompt[shared:])
    return np.array(entries, dtype=_PROMPTS), np.concatenate(endings)


def _joined(documents: list[Document]) -> tuple[np.ndarray, np.ndarray]:
    documents = documents or [document([], [])]
    return np.concatenate([d.tokens for d in documents]), np.concatenate([d.supervised for d in documents])


class _Summary:
    """The digest and the range of ids of one model's tokens, as they are written."""

    def __init__(self) -> None:
        self.digests = [xxhash.xxh3_128() for _ in range(3)]
        self.lowest = self.highest = 0

    def add(self, tokens: np.ndarray, supervised: np.ndarray, lengths: np.ndarray) -> None:
        for digest, values in zip(self.digests, (tokens, supervised, lengths), strict=True):
            digest.update(values.tobytes())
        self.lowest, self.highest = (
            int(tokens.min(initial=self.lowest)),
            int(tokens.max(initial=self.highest)),
        )

    def to_json(self) -> dict[str, Any]:
        digest = xxhash.xxh3_128_hexdigest(b"".join(digest.digest() for digest in self.digests))
        return {"id_range": [self.lowest, self.highest], "digest": digest}


def write_store(
    folder: Path, parts: Sequence[str], teacher_ids: Sequence[str], chunks: Iterable[Chunk]
) -> None:
    counts, student, teacher = Counts(), _Summary(), _Summary()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _FILES}
        for chunk in chunks:
            for name, dtype in _FILES.items():
                files[name].write(getattr(chunk, name).astype(dtype).tobytes())
            student.add(chunk.tokens, chunk.supervised, chunk.index["length"])
            teacher.add(chunk.teacher_tokens, chunk.teacher_supervised, chunk.index["teacher_length"])
            counts += chunk.counts
    summary = {
        "format_version": VERSION,
        "parts": list(parts),
        "teacher_ids": list(teacher_ids),
        "counts": counts.to_json(),
        "student": student.to_json(),
        "teacher": teacher.to_json(),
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
    return checksum(folder / "store.json", *(folder / f"{name}.bin" for name in _FILES))


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self._summary = summary = read_json(folder / "store.json")
        self._arrays = arrays = {
            name: np.memmap(folder / f"{name}.bin", dtype, "r")
            if summary["bytes"][name]
            else np.empty(0, dtype)
            for name, dtype in _FILES.items()
        }
        self.parts: list[str] = summary["parts"]
        self.teacher_ids: list[str] = summary["teacher_ids"]
        self.counts = Counts.from_json(summary["counts"])
        self.id_range: list[int] = summary["student"]["id_range"]
        self.digest: str = summary["student"]["digest"]  # covers only tokens and labels, not file names
        self.tokens, self.index, self.rows = arrays["tokens"], arrays["index"], arrays["rows"]
        self.lengths = np.array(self.index["length"])
        self._ends = self.lengths.cumsum()
        self._teacher_ends = self.index["teacher_length"].cumsum()
        self._prompt_ends = arrays["prompts"]["ending"].cumsum(dtype=np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Document:
        entry = self.index[number]
        origin, is_prompt = f"{self.parts[entry['part']]}, row {entry['row']}", not entry["supervised"]

        def read(prefix: str, end: int, prompt_number: int) -> Document:
            span = slice(end - entry[f"{prefix}length"], end)
            tokens, supervised = (
                np.array(self._arrays[prefix + name][span]) for name in ("tokens", "supervised")
            )
            doc = Document(
                tokens, supervised, origin, is_prompt=is_prompt, teacher_id=self.teacher_ids[entry["teacher"]]
            )
            shared, length = self._arrays["prompts"][prompt_number].tolist()
            if not shared + length:
                return doc
            stop = self._prompt_ends[prompt_number]
            prompt = np.concatenate([tokens[:shared], self._arrays["prompt_endings"][stop - length : stop]])
            return doc._replace(prompts={answer_spans(doc)[-1].start: prompt.copy})

        view = (
            read("teacher_", self._teacher_ends[number], 2 * number + 1) if entry["teacher_length"] else None
        )
        return read("", self._ends[number], 2 * number)._replace(teacher_view=view)

    @functools.cached_property
    def for_teacher(self) -> "TokenStore":
        return _TeacherStore(self) if self._summary["bytes"]["teacher_tokens"] else self

    def row_starts(self) -> np.ndarray:
        """A mask that is True for the first document of each row."""
        return (np.diff(self.index["part"], prepend=-1) != 0) | (np.diff(self.index["row"], prepend=-1) != 0)

    def holders_of(self, positions: np.ndarray) -> np.ndarray:
        """The numbers of the documents that hold these of `tokens`."""
        return np.searchsorted(self._ends, positions, side="right")

    def is_for(self, teacher_id: str) -> np.ndarray:
        """A mask that is True for that teacher's documents."""
        return (np.array(self.teacher_ids) == teacher_id)[self.index["teacher"]]


class _TeacherStore(TokenStore):
    """A store's documents as the teacher sees them. `tokens`, `id_range` and `digest` cover only the views."""

    def __init__(self, store: TokenStore) -> None:
        self._store, self.for_teacher, self.teacher_ids = store, self, store.teacher_ids
        self.parts, self.counts, self.index, self.rows = store.parts, store.counts, store.index, store.rows
        self.id_range, self.digest = (store._summary["teacher"][key] for key in ("id_range", "digest"))
        self.tokens, self._ends = store._arrays["teacher_tokens"], store._teacher_ends
        self.lengths = np.where(store.index["teacher_length"], store.index["teacher_length"], store.lengths)

    def __getitem__(self, number: int) -> Document:
        return self._store[number].for_teacher

"""What a `generate` run stores as it goes, so that it can resume on any number of ranks.

A hidden folder beside the output holds generate.json, with the settings, and a file of answers from each rank of
each start. No file is appended to by a later start, so a line that a kill has torn costs only that answer.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tt_ext.errors import UserError
from tt_ext.runtime import files

# Version 1 has one digest of all prompts, `settings.prompts`, in place of the two hashes in each entry.
FORMAT_VERSION = 2
DISK_HINT = "Free some space, and run the same command again: it goes on where it stopped."

_PLACE = np.dtype(
    [(name, np.int64) for name in ("number", "sample", "file", "offset")]
    + [(name, np.uint64) for name in ("source_hash", "prompt_hash")]
)


class Entry(NamedTuple):
    """One answer, before any is filtered out."""

    number: int
    sample: int
    row: dict[str, Any]  # the prompt
    answer: dict[str, Any]
    reference: str | None
    length: int  # in the teacher's tokens
    stopped: bool
    has_unreadable_call: bool
    had_control_tokens: bool
    source_hash: int = 0  # These two are those of its `Prompt`.
    prompt_hash: int = 0


class Index:
    """Which answers are stored, and where. It is all arrays, since there may be many millions."""

    def __init__(self, paths: Sequence[Path], places: np.ndarray, samples: int) -> None:
        places = places[places["sample"] < samples]
        _, firsts = np.unique(places["number"] * samples + places["sample"], return_index=True)
        self._paths, self._places, self.samples = paths, places[firsts], samples
        # The rest is by a row's number, up to the last row that has an answer.
        self.rows = int(places["number"].max(initial=-1)) + 1
        self._has = np.zeros((self.rows, samples), dtype=bool)
        self._has[places["number"], places["sample"]] = True
        self._is_done = np.count_nonzero(self._has, axis=1) == samples
        self.source_hashes, self.prompt_hashes = np.zeros((2, self.rows), dtype=np.uint64)
        self.source_hashes[places["number"]] = places["source_hash"]
        self.prompt_hashes[places["number"]] = places["prompt_hash"]

    def __len__(self) -> int:
        return len(self._places)

    def missing_samples(self, number: int) -> Sequence[int]:
        if number >= self.rows:
            return range(self.samples)
        return () if self._is_done[number] else np.flatnonzero(~self._has[number]).tolist()

    def numbers(self) -> Iterator[int]:
        """The row's number for each of `entries`."""
        return map(int, self._places["number"])

    def entries(self) -> Iterator[Entry]:
        """In the order of the rows, whichever rank answered them."""
        for place in self._places:
            number, sample, file_number, offset, *_ = place.item()
            path, entry = self._paths[file_number], None
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(offset)
                entry = _parse(file.readline())
            if entry is None or (entry.number, entry.sample) != (number, sample):
                raise UserError(
                    f"{path} changed while it was read, so no output is written. Run the same command again: "
                    "it generates the answers that are missing."
                )
            yield entry


class Journal:
    def __init__(self, output: Path) -> None:
        # Hidden, so that it is not taken for data if the output is inside the data's folder.
        self.folder = output.with_name(f".{output.name}.progress")
        self._record = self.folder / "generate.json"

    def read_record(self) -> dict[str, Any]:
        """Empty if no answer has been stored, so that a start that failed early binds no later one."""
        record = files.read_json(self._record) if os.path.lexists(self._record) else None
        if record is not None and not (isinstance(record, dict) and {"settings", "teacher"} <= record.keys()):
            raise UserError(
                f"{self._record} is not one of tt_ext's files, so it is not replaced. Move it, or choose another "
                "generate.output."
            )
        if not any(file.stat().st_size for file in self._files()):
            return {}
        if record is None:
            raise UserError(
                f"{self._record} is missing, so the run cannot resume. Restore it, or choose another generate.output."
            )
        return files.read_versioned(self._record, FORMAT_VERSION)

    def write_record(self, record: dict[str, Any]) -> None:
        with files.writing(self._record, DISK_HINT):
            files.write_json(self._record, record | {"format_version": FORMAT_VERSION})
            files.sync(self._record)

    def refuse(self, differences: Sequence[str]) -> None:
        """Raises if anything differs from the run that is resumed."""
        if differences:
            raise UserError(
                f"{self.folder} holds answers that were generated with other settings. What differs:\n"
                + "".join(f"  {difference}\n" for difference in differences)
                + "Use those settings, choose another generate.output, or delete that folder to start again."
            )

    @contextmanager
    def appending(self) -> Iterator[Callable[[Entry], None]]:
        path = self.folder / f"answers_{uuid.uuid4().hex}.jsonl"

        def append(entry: Entry) -> None:
            files.check_claim(path)
            with files.writing(path, DISK_HINT), path.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry._asdict(), default=str) + "\n")

        yield append
        with files.writing(path, DISK_HINT), suppress(FileNotFoundError):  # A rank may have had no prompt.
            files.sync(path)

    def index(self, samples: int) -> Index:
        """Of the whole entries. A damaged one counts as missing."""
        files.check_claim(self._record)
        paths = self._files()

        def places() -> Iterator[tuple[int, ...]]:
            for file_number, path in enumerate(paths):
                with path.open("rb") as file:
                    offset = 0
                    for line in file:
                        if (x := _parse(line)) is not None:
                            yield x.number, x.sample, file_number, offset, x.source_hash, x.prompt_hash
                        offset += len(line)

        return Index(paths, np.fromiter(places(), _PLACE), samples)

    def _files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("answers_*.jsonl") if path.is_file())


def _parse(line: bytes) -> Entry | None:
    with suppress(ValueError, TypeError, LookupError):
        entry = Entry(**json.loads(line))
        if isinstance(entry.answer["content"], str) and entry.row["messages"] and min(entry[:2]) >= 0:
            return entry
    return None

"""What a `generate` run stores as it goes, so that it can resume on any number of ranks.

A hidden folder beside the output holds generate.json, with the settings, and a file of answers from each rank of
each start. No file is appended to by a later start, so a line that a kill has torn costs only that answer.
"""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tt_ext.errors import UserError
from tt_ext.teacher.cache.identity import teacher_differences
from tt_ext.utils import files

FORMAT_VERSION = 1
DISK_HINT = "Free some space, and run the same command again: it goes on where it stopped."
_DIGESTS = {"prompts": "the prompts, as the teacher reads them", "teacher_prompt": "teacher_prompt"}

Key = tuple[int, int]  # the number of a row, and of one of its samples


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


class Journal:
    def __init__(self, output: Path) -> None:
        # Hidden, so that it is not taken for data if the output is inside the data's folder.
        self.folder = output.with_name(f".{output.name}.progress")
        self._record = self.folder / "generate.json"

    def read_record(self) -> dict[str, Any]:
        """Empty if no answer has been stored, so that a start that failed early binds no later one."""
        if not any(file.stat().st_size for file in self._files()):
            return {}
        if not self._record.is_file():
            raise UserError(f"{self._record} is missing, so the run cannot resume. Delete {self.folder}.")
        return files.read_versioned(self._record, FORMAT_VERSION)

    def start(self, record: dict[str, Any]) -> None:
        """Stores the settings of a new run, or refuses those that differ from the run being resumed."""
        earlier = self.read_record()
        if not earlier:
            with files.writing(self._record, DISK_HINT):
                files.write_json(self._record, {"format_version": FORMAT_VERSION, **record})
                files.sync(self._record)
            return
        differences = teacher_differences(earlier["teacher"], record["teacher"])
        for key, now in record["settings"].items():
            if (was := earlier["settings"][key]) != now:
                differences.append(_DIGESTS.get(key) or f"{key}: it was {was}, and is {now}")
        if differences:
            raise UserError(
                f"{self.folder} holds answers that were generated with other settings. What differs:\n"
                + "".join(f"  {difference}\n" for difference in differences)
                + "Use those settings, choose another generate.output, or delete that folder to start again."
            )

    @contextmanager
    def appending(self) -> Iterator[Callable[[Entry], None]]:
        path = self.folder / f"answers_{uuid.uuid4().hex}.jsonl"
        with files.writing(path, DISK_HINT):
            path.touch()

        def append(entry: Entry) -> None:
            with files.writing(path, DISK_HINT), path.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry._asdict(), default=str) + "\n")

        yield append
        with files.writing(path, DISK_HINT):
            files.sync(path)

    def index(self) -> dict[Key, tuple[Path, int]]:
        """The file and the offset of each whole entry."""
        places = {}
        for path in self._files():
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    if (entry := _parse(line)) is not None:
                        places[entry.number, entry.sample] = path, offset
                    offset += len(line)
        return places

    def entries(self) -> Iterator[Entry]:
        """In the order of the rows, whichever rank answered them."""
        for _, (path, offset) in sorted(self.index().items()):
            with path.open("rb") as file:
                file.seek(offset)
                yield Entry(**json.loads(file.readline()))

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("answers_*.jsonl"))


def _parse(line: bytes) -> Entry | None:
    try:
        return Entry(**json.loads(line))
    except (ValueError, TypeError):
        return None

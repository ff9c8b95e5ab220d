"""What an evaluation has worked out, kept so that nothing is worked out twice and a killed one goes on."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.runtime import files

FORMAT_VERSION = 1
_DISK_HINT = "Free some space, and run the same command again."


def key_of(*parts: Any) -> str:
    """A hash of JSON values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


class Store(Mapping[str, Any]):
    """JSON values by key, as a folder held them when it was opened, and those added since.

    Each process appends to a file of its own, so ranks need no lock. A line that is cut off or damaged is passed
    over, and its value is then worked out again.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{secrets.token_hex(8)}.jsonl"
        self._values: dict[str, Any] = {}
        for file in sorted(folder.glob("*.jsonl")):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, LookupError, TypeError):
                    entry = json.loads(line)
                    if entry["format_version"] == FORMAT_VERSION and entry["hash"] == key_of(
                        entry["key"], entry["value"]
                    ):
                        self._values[entry["key"]] = entry["value"]

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def add(self, key: str, value: Any) -> None:
        """Call it from one thread."""
        self._values[key] = value = json.loads(json.dumps(value))
        entry = {"format_version": FORMAT_VERSION, "key": key, "value": value, "hash": key_of(key, value)}
        with files.writing(self._file, _DISK_HINT):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="ascii") as file:
                file.write(json.dumps(entry) + "\n")

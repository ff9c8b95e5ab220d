"""Finds damage in a checkpoint folder before anything is loaded from it."""

import io
import json
import zipfile
from collections.abc import Iterable
from pathlib import Path

from tt_ext.checkpoint.safe_reader import SafeReader
from tt_ext.errors import first_line
from tt_ext.runtime.files import checksum

CHECKSUMS_FILE = "checksums.json"


def checksums_of(files: Iterable[Path]) -> dict[str, str]:
    return {file.name: checksum(file) for file in files}


def find_damage(folder: Path, rank: int, world_size: int) -> str | None:
    """What is wrong with this rank's share of the files, or None."""
    try:
        if (folder / CHECKSUMS_FILE).exists():
            return _check_files(folder, rank, world_size)
        if json.loads((folder / "state.json").read_bytes())["format_version"] != 1:
            return f"{CHECKSUMS_FILE} is missing"
        return _check_version_1(folder, rank, world_size)
    except Exception as error:  # Damaged JSON, pickles and archives raise almost any type.
        return first_line(error)


def _check_files(folder: Path, rank: int, world_size: int) -> str | None:
    stored = json.loads((folder / CHECKSUMS_FILE).read_bytes())
    for name in sorted({"state.json", ".metadata", *stored})[rank::world_size]:
        if checksum(folder / name) != stored.get(name):
            return f"the checksum of {name} is wrong"
    return None


def _check_version_1(folder: Path, rank: int, world_size: int) -> str | None:
    """Version 1 has no checksums.json, but torch stores each tensor as a zip archive with a CRC."""
    locations = list(SafeReader(folder).read_metadata().storage_data.values())
    for location in locations[rank::world_size]:
        with (folder / location.relative_path).open("rb") as file:
            file.seek(location.offset)
            archive = zipfile.ZipFile(io.BytesIO(file.read(location.length)))
        if archive.testzip() is not None:
            return f"a checksum in {location.relative_path} is wrong"
    return None

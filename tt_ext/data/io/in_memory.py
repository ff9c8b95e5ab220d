"""Rows that are given from Python. They are written to a file, so that all that follows reads them as any other.

The file is named by its content. So the same rows are the same data for a resume, a cache and every rank.
"""

import datetime
import decimal
import json
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets
import xxhash

from tt_ext.data.io.values import arrow_rows
from tt_ext.errors import UserError, first_line
from tt_ext.runtime import files

_BLOCK = re.compile(r"dataset(\.\d+|\[\d+\])?")
_SOURCE = re.compile(rf"data|val_data|(val_data|{_BLOCK.pattern})\.source")
_FILE = re.compile(r"rows_from_python/[0-9a-f]{32}\.json\Z")


def with_rows_stored(value: Any, key: str = "") -> Any:
    """A config or a dict of overrides, with a file's name wherever it had rows. `value` is not changed."""
    if isinstance(value, datasets.DatasetDict):
        raise UserError(
            f"{key} has the splits {', '.join(map(str, value))}. Give one, as in dataset['train']."
        )
    is_list = isinstance(value, list | tuple)
    if isinstance(value, datasets.Dataset) or (is_list and key != "dataset" and _takes_rows(key)):
        file = str(_store(value, key))
        return {"source": file} if _BLOCK.fullmatch(key) else file
    if isinstance(value, dict):
        return {name: with_rows_stored(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if is_list and key == "dataset":
        return [with_rows_stored(block, f"dataset.{index}") for index, block in enumerate(value)]
    return value


def is_stored_rows(source: str) -> bool:
    return bool(_FILE.search(source))


def _takes_rows(key: str) -> bool:
    return bool(_SOURCE.fullmatch(key) or _BLOCK.fullmatch(key))


def _store(rows: Any, key: str) -> Path:
    if not len(rows):
        raise UserError(f"{key} has no rows.")
    folder, digest = files.cache_root().absolute() / "rows_from_python", xxhash.xxh3_128()
    draft = folder / f".{uuid.uuid4().hex}.partial"  # Every rank writes the same file at once.
    with files.writing(draft, "Free some space, or point TT_EXT_CACHE at a folder that you can write to."):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                # An array, since a file with one object may be taken for a wrapper of rows.
                for number, row in enumerate(_plain_rows(rows), 1):
                    text = ("[\n" if number == 1 else ",\n") + _as_json(row, f"{key}, row {number}")
                    digest.update(line := text.encode(errors="backslashreplace"))
                    file.write(line)
                file.write(b"\n]\n")
            return draft.replace(folder / f"{digest.hexdigest()}.json")
        finally:
            draft.unlink(missing_ok=True)


def _plain_rows(rows: Any) -> Iterable[Any]:
    if isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":  # `with_transform` must run.
        return arrow_rows(rows.with_format("arrow").iter(256))
    return rows


def _as_json(row: Any, origin: str) -> str:
    if not isinstance(row, Mapping):
        raise UserError(
            f"{origin} is a {type(row).__name__}, but a row must be a dict, such as {{'prompt': 'Hello'}}."
        )
    try:
        return json.dumps(row, ensure_ascii=False, default=_plain_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{origin}: {first_line(error)}. Convert that column to text, or remove it."
        ) from None


def _plain_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # of numpy or torch
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta | decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which cannot be stored as JSON")

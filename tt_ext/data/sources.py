"""What `data=` may name: a file, a folder of files, a `save_to_disk` folder or a hub id."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import xxhash

from tt_ext.compat.tune import arrow_fingerprint
from tt_ext.data.readers import Reading, Rows, kind_of, read_rows
from tt_ext.errors import UserError, first_line, suggest
from tt_ext.runtime.hub import looks_like_hub_id

TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "train")


@dataclass(frozen=True)
class Part:
    """One file or one Arrow data set."""

    name: str
    fingerprint: str | None  # changes whenever the rows do; None if that cannot be known
    rows: Callable[[], Rows]


def find_parts(source: str, subset: str | None, splits: Sequence[str], reading: Reading) -> list[Part]:
    """Of a source with splits, the first of `splits` that it has."""
    path = Path(source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_arrow_part(source, partial(datasets.load_from_disk, str(path)), splits)]
    if path.is_dir():
        return [_file_part(file, reading) for file in _files_in(path, splits)]
    if path.is_file():
        return [_file_part(path, reading)]
    if kind_of(path) or not looks_like_hub_id(source):
        raise UserError(f"The data '{source}' is no file, folder or hub id (owner/name). Check the path.")
    return [_arrow_part(source, partial(datasets.load_dataset, source, subset), splits)]


def _files_in(folder: Path, splits: Sequence[str]) -> list[Path]:
    names = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*"))}
    files = [path for path, name in names.items() if kind_of(path) and "/." not in f"/{name}"]
    if not files:
        raise UserError(f"{folder} holds no JSON, JSONL, CSV, Parquet or text file. Check the path.")
    words = {file: set(re.split(r"[^a-z]+", names[file])) for file in files}
    if tuple(splits) == TRAINING_SPLITS:
        # Held-out files beside the training ones must not be trained on.
        held_out = set(VALIDATION_SPLITS) - set(TRAINING_SPLITS)
        return [file for file in files if "train" in words[file] or not words[file] & held_out] or files
    for split in splits:
        if chosen := [file for file in files if split in words[file]]:
            return chosen
    if len(splits) == 1:
        raise UserError(f"No file in {folder} has '{splits[0]}' in its name. Check dataset.split.")
    return files


def _file_part(path: Path, reading: Reading) -> Part:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return Part(str(path.resolve()), digest.hexdigest(), partial(read_rows, path, reading))


def _arrow_part(source: str, load: Callable[[], Any], splits: Sequence[str]) -> Part:
    try:
        table = load()
    except Exception as error:  # datasets lets the errors of Arrow and of its HTTP library through.
        raise UserError(
            f"Cannot load the data set '{source}': {first_line(error)}.\n"
            "Check the path or name and the connection; for a private one run `hf auth login`."
        ) from error
    if isinstance(table, datasets.DatasetDict):
        split = next((name for name in splits if name in table), None)
        if split is None:
            raise UserError(
                f"'{source}' has no split '{splits[0]}'. Set dataset.split. {suggest(splits[0], table)}"
            )
        table, source = table[split], f"{source} ({split})"
    table = table.with_format(None)
    files = [Path(file["filename"]).stat() for file in table.cache_files]
    # Arrow's fingerprint is only as good as whoever saved it, so the files vouch for it too.
    fingerprint = str([arrow_fingerprint(table), *((file.st_size, file.st_mtime_ns) for file in files)])
    return Part(source, fingerprint, lambda: enumerate(table, 1))

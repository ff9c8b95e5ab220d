"""What `data=` may name: a file, a folder of files, a `save_to_disk` folder or a hub id."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import xxhash

from tt_ext.data.io.arrow_rows import arrow_rows
from tt_ext.data.io.folders import choose_files
from tt_ext.data.io.readers import ReadOptions, Rows, kind_of, read_rows
from tt_ext.errors import UserError, first_line, suggest
from tt_ext.runtime.hub import downloading, looks_like_hub_id
from tt_ext.runtime.torchtune_internals import arrow_fingerprint

TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "train")


@dataclass(frozen=True)
class Part:
    """One file or one Arrow data set."""

    name: str
    fingerprint: str | None  # changes whenever the rows do; None if that cannot be known
    rows: Callable[[], Rows]


def find_parts(source: str, subset: str | None, options: ReadOptions) -> tuple[list[Part], dict[str, str]]:
    """Returns the parts to read and, for a folder, why each other file is left out."""
    path = Path(source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_arrow_part(source, partial(datasets.load_from_disk, str(path)), options)], {}
    if path.is_dir():
        files, left_out = choose_files(path, options.splits)
        return [_file_part(file, options) for file in files], left_out
    if path.is_file():
        return [_file_part(path, options)], {}
    if not is_hub_data(source):
        raise UserError(f"The data '{source}' is not a file, folder or hub id (owner/name). Check the path.")
    with downloading(source, "dataset", Path(datasets.config.HF_DATASETS_CACHE)):
        return [_arrow_part(source, partial(datasets.load_dataset, source, subset), options)], {}


def is_hub_data(source: str) -> bool:
    """For a source that is not a local path. One with a data file's extension is a mistyped path, not a hub id."""
    return looks_like_hub_id(source) and not kind_of(Path(source))


def _file_part(path: Path, options: ReadOptions) -> Part:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return Part(str(path.resolve()), digest.hexdigest(), partial(read_rows, path, options))


def _arrow_part(source: str, load: Callable[[], Any], options: ReadOptions) -> Part:
    splits = options.splits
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
    # A saved fingerprint does not change if the files are replaced, so add their sizes and times.
    fingerprint = str([arrow_fingerprint(table), *((file.st_size, file.st_mtime_ns) for file in files)])
    return Part(source, fingerprint, lambda: enumerate(arrow_rows(table.with_format("arrow").iter(256)), 1))

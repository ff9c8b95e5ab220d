"""What `data=` may name: a file, a folder of files, a `save_to_disk` folder or a hub id.

docs/data.md states which files of a folder belong to a split.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from tt_ext.data.io.in_memory import is_stored_rows
from tt_ext.data.io.readers import ReadOptions, Rows, kind_of, read_rows
from tt_ext.data.io.values import arrow_rows
from tt_ext.errors import UserError, first_line, suggest
from tt_ext.runtime.files import checksum
from tt_ext.runtime.hub import downloading, looks_like_hub_id
from tt_ext.runtime.logging import logger
from tt_ext.runtime.text_files import COMPRESSED_SUFFIXES
from tt_ext.runtime.torchtune_internals import arrow_fingerprint

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
    **dict.fromkeys(("test", "testing"), "test"),
    "dev": "dev",
}
_SPLIT = "|".join(_SPLIT_OF)
# The split is the last word, ignoring words such as "set" and numbers: val, valset, gsm8k_test, test_data_01.
_ENDS_IN_SPLIT = re.compile(
    rf"(?:^|[^a-z])({_SPLIT})(?:[^a-z]|set|data|split|part|shard|(?<=\d)[kv]|v(?=\d))*$"
)
_HUB_SHARD = re.compile(rf"^({_SPLIT})[^a-z](?:.*-)?\d+-of-\d+")  # test_sft-00000-of-00001-f7dfac4afe5b93f4
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_SPLIT})(?![a-z])")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|authors|requirements)([^a-z].*)?\.txt"
    r"|(dataset_infos?|dataset-metadata|metadata|config|croissant)\.json|~\$.*"
)
_MOST_LISTED = 20
TRAINING_SPLITS = ("train",)
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "train")


def _choose_files(folder: Path, splits: Sequence[str]) -> tuple[list[Path], dict[str, str]]:
    """The files of the first of `splits` that has any, and why each other file is left out."""
    names = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*"))}
    visible = [path for path, name in names.items() if "/." not in f"/{name}" and not path.is_dir()]
    reasons = {
        path: "not a data file"
        for path in visible
        if not kind_of(path) or _NOT_DATA.fullmatch(path.name.lower())
    }
    stems = {path: _without_suffixes(names[path]) for path in visible if path not in reasons}
    if not stems:
        raise UserError(
            f"{folder} holds no JSON, JSONL, CSV, Excel, Parquet, Arrow or text file. Check the path."
        )
    patterns = {_SPLIT_WORD.sub("*", stem) for stem in stems.values() if "train" in _SPLIT_WORD.findall(stem)}
    split_of = {path: _split_of(stem, patterns) for path, stem in stems.items()}
    taken = next(filter(None, (_files_of(split, split_of, stems, len(splits) == 1) for split in splits)), [])
    if not taken and "train" not in splits:
        raise UserError(f"No file in {folder} has '{splits[0]}' in its name. Check dataset.split.")
    if not taken:
        held_out = sorted(set(split_of.values()))
        raise UserError(
            f"Every data file in {folder} is named as held out ({', '.join(held_out)}). To read such files all the "
            f"same, set dataset.split={held_out[0]}, or name one file."
        )
    reasons |= {path: f"of the {split_of[path]} split" for path in stems.keys() - taken}
    return taken, {str(path): reasons[path] for path in visible if path in reasons}


def log_files(title: str, taken: Sequence[str], left_out: dict[str, str]) -> None:
    if len(taken) > 1 or left_out:
        logger.info(f"{title}: files taken: {_listed(taken)}.")
    if left_out:
        logger.info(
            f"{title}: files left out: {_listed([f'{name} ({why})' for name, why in left_out.items()])}."
        )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def _without_suffixes(name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    return stem.rpartition(".")[0] if f".{suffix}" in COMPRESSED_SUFFIXES else stem


def _split_of(stem: str, training_patterns: set[str]) -> str:
    """The split that the file's name ends in, or else that of the nearest folder that names one."""
    for name in reversed(stem.split("/")):
        if found := _HUB_SHARD.search(name) or _ENDS_IN_SPLIT.search(name):
            return _SPLIT_OF[found[1]]
    # A split word elsewhere in the name counts only beside a training file of the same pattern:
    # test_questions is held out beside train_questions, but dev_tools alone is trained on.
    if _SPLIT_WORD.sub("*", stem) in training_patterns:
        return _SPLIT_OF[_SPLIT_WORD.findall(stem)[-1]]
    return "train"


def _files_of(split: str, split_of: dict[Path, str], stems: dict[Path, str], is_explicit: bool) -> list[Path]:
    split = split.lower()
    files = [path for path in stems if split_of[path] == _SPLIT_OF.get(split)]
    if files or not is_explicit or split == "train":
        return files
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])")
    return [path for path, stem in stems.items() if word.search(stem)]


@dataclass(frozen=True)
class DataFile:
    """One file or one Arrow data set."""

    name: str
    fingerprint: str | None  # changes whenever the rows do; None if that cannot be known
    rows: Callable[[], Rows]


def find_parts(
    source: str, subset: str | None, options: ReadOptions
) -> tuple[list[DataFile], dict[str, str]]:
    """Returns the parts to read and, for a folder, why each other file is left out."""
    path = Path(source).expanduser()
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [_from_arrow(source, partial(datasets.load_from_disk, str(path)), options)], {}
    if path.is_dir():
        files, left_out = _choose_files(path, options.splits)
        return [_from_file(file, options) for file in files], left_out
    if path.is_file():
        return [_from_file(path, options)], {}
    if is_stored_rows(source):
        raise UserError(
            f"These rows were given from Python, and their copy in the cache, {source}, is gone. Pass the same rows "
            "to tt_ext.api again."
        )
    if not is_hub_data(source):
        raise UserError(f"The data '{source}' is not a file, folder or hub id (owner/name). Check the path.")
    with downloading(source, "dataset", Path(datasets.config.HF_DATASETS_CACHE)):
        return [_from_arrow(source, partial(datasets.load_dataset, source, subset), options)], {}


def is_hub_data(source: str) -> bool:
    """For a source that is not a local path. One with a data file's extension is a mistyped path, not a hub id."""
    return looks_like_hub_id(source) and not kind_of(Path(source))


def _from_file(path: Path, options: ReadOptions) -> DataFile:
    try:
        return DataFile(str(path.resolve()), checksum(path), partial(read_rows, path, options))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _from_arrow(source: str, load: Callable[[], Any], options: ReadOptions) -> DataFile:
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
    return DataFile(
        source, fingerprint, lambda: enumerate(arrow_rows(table.with_format("arrow").iter(256)), 1)
    )

"""Which files of a folder labels version 1 reads."""

import re
from collections.abc import Sequence
from pathlib import Path

from tt_ext.errors import UserError

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".txt", ".parquet")
_HELD_OUT = {"validation", "valid", "val", "dev", "eval", "test"}


def choose_files(folder: Path, splits: Sequence[str]) -> tuple[list[Path], dict[str, str]]:
    names = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*"))}
    visible = [path for path, name in names.items() if "/." not in f"/{name}"]
    files = [path for path in visible if Path(names[path].removesuffix(".gz")).suffix in _SUFFIXES]
    if not files:
        raise UserError(f"{folder} holds no JSON, JSONL, CSV, Parquet or text file. Check the path.")
    taken = _of_split({file: set(re.split(r"[^a-z]+", names[file])) for file in files}, splits, folder)
    rest = sorted(set(visible) - set(taken))
    return taken, {str(path): "by the rule of labels version 1" for path in rest if path.is_file()}


def _of_split(words: dict[Path, set[str]], splits: Sequence[str], folder: Path) -> list[Path]:
    if tuple(splits) == ("train",):
        return [file for file in words if "train" in words[file] or not words[file] & _HELD_OUT] or list(
            words
        )
    for split in splits:
        if chosen := [file for file in words if split in words[file]]:
            return chosen
    if len(splits) == 1:
        raise UserError(f"No file in {folder} has '{splits[0]}' in its name. Check dataset.split.")
    return list(words)

"""Tells the records and reports that tt_ext wrote from a user's files of the same name, by their content."""

import os
from pathlib import Path

from tt_ext.errors import UserError
from tt_ext.utils import files

# Every released format has these keys.
_KEYS = {
    "run.json": {"format_version", "config", "total_steps", "versions"},
    "evaluation.json": {"format_version", "scores", "generations"},
}
_REPORT_TITLE = b"<title>tt_ext: "


def is_ours(path: Path) -> bool:
    """`path` is a run.json, an evaluation.json, or under any other name a report."""
    try:
        if path.name in _KEYS:
            record = files.read_json(path)
            return isinstance(record, dict) and _KEYS[path.name] <= record.keys()
        with path.open("rb") as file:
            return _REPORT_TITLE in file.read(1024)
    except (UserError, OSError):
        return False


def check_may_replace(path: Path) -> None:
    is_empty = path.is_file() and path.stat().st_size == 0
    if os.path.lexists(path) and not is_empty and not is_ours(path):
        raise UserError(
            f"{path} is not one of tt_ext's files, so it is not replaced. Move it, or write elsewhere."
        )

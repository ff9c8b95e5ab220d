"""Tells the records and reports that tt_ext wrote from a user's files of the same name, by their content."""

import os
from pathlib import Path

from tt_ext.errors import UserError
from tt_ext.runtime import files

# Every released format has these keys.
_KEYS = {
    "run.json": {"format_version", "config", "total_steps", "versions"},
    "evaluation.json": {"format_version", "scores", "generations"},
}
_REPORT_TITLE = b"<title>tt_ext: "


def is_ours(path: Path, kind: str | None = None) -> bool:
    """`kind` is run.json, evaluation.json or report.html. By default it is the file's name."""
    try:
        if keys := _KEYS.get(kind or path.name):
            record = files.read_json(path)
            return isinstance(record, dict) and keys <= record.keys()
        with path.open("rb") as file:
            return _REPORT_TITLE in file.read(1024)
    except (UserError, OSError):
        return False


def check_may_replace(path: Path, kind: str | None = None) -> None:
    is_empty = path.is_file() and path.stat().st_size == 0
    if os.path.lexists(path) and not is_empty and not is_ours(path, kind):
        what = "reports" if kind else "files"
        raise UserError(
            f"{path} is not one of tt_ext's {what}, so it is not replaced. Move it, or write elsewhere."
        )

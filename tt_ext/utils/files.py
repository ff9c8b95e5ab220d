"""Atomic writes: after a kill or a full disk, a file or folder is either complete or absent."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tt_ext.errors import UserError, first_line


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tt_ext"
    return Path(os.environ.get("TT_EXT_CACHE") or default)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore or download it again.") from error


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    record = read_json(path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so tt_ext did not write it. Check the path.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}; this tt_ext reads up to {newest}. Upgrade tt_ext."
        )
    return record


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NaN and infinity become null."""
    plain = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(plain, indent=indent, ensure_ascii=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    draft = draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def copy_matching(source: Path, patterns: Iterable[str], target: Path) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)


def draft_of(target: Path) -> Path:
    """The temporary path to write to, before renaming it to `target`."""
    return target.with_name(f".{target.name}.partial")


def start_draft(target: Path) -> Path:
    draft = draft_of(target)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def publish(target: Path) -> None:
    """Flushes the draft folder to disk, then renames it to `target`."""
    draft = draft_of(target)
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    remove(target)
    draft.rename(target)
    sync(target.parent)


def remove(folder: Path) -> None:
    """Renames the folder before deleting it, so that a kill cannot leave it half deleted under its real name."""
    renamed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    if folder.exists():
        folder.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)


@contextmanager
def writing(target: Path, hint: str) -> Iterator[None]:
    """Turns a failed write into a `UserError` with `hint`, and deletes the draft to free its space."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft_of(target), ignore_errors=True)
        raise UserError(f"Cannot write {target}: {first_line(error)}.\n{hint}") from error


@contextmanager
def atomic_folder(target: Path, hint: str) -> Iterator[Path]:
    with writing(target, hint):
        draft = start_draft(target)
        try:
            yield draft
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        publish(target)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Holds a lock that is released if this process dies. With `wait=False`, yields False if it is taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            # Unlike flock, lockf is not inherited by forked workers that might outlive us.
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            acquired = True
        except OSError as error:
            # Any other error means a file system without locks, as some cluster mounts are.
            acquired = error.errno not in (errno.EAGAIN, errno.EACCES)
        yield acquired


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

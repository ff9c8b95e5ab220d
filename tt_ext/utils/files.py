"""Atomic writes: after a kill or a full disk, a file or folder is either complete or absent.

Nothing here writes to a folder that this process has lost, or deletes a file that the user put into one of ours.
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tt_ext.errors import UserError, first_line
from tt_ext.utils import ownership
from tt_ext.utils.logging import logger
from tt_ext.utils.ownership import check_claim as check_claim

_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".gguf", ".bin", ".pt", ".pth", ".onnx")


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
    check_claim(path)
    draft = draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def add_file(folder: Path, name: str, text: str) -> None:
    """Adds a file to a folder that `atomic_folder` has just written, beside any that the user has of that name."""
    path = folder / name
    if not (path.is_file() and path.read_bytes() == text.encode(errors="backslashreplace")):
        if os.path.lexists(path):
            path = ownership.unused_name(path.with_stem(f"{path.stem}.new"))
            logger.info(f"{folder / name} stays as it is. This export's own is {path.name}.")
        write_text(path, text)
    ownership.add_to_manifest(folder, [path.name], ownership.read_manifest(folder))


def copy_matching(source: Path, patterns: Iterable[str], target: Path) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, target / file.name)


def draft_of(target: Path) -> Path:
    """The temporary path to write to, before renaming it to `target`."""
    return target.with_name(f".{target.name}.partial")


def start_draft(target: Path) -> Path:
    check_claim(target)
    draft = draft_of(target)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    return draft


def _remove_draft(target: Path) -> None:
    check_claim(target)  # In a lost folder, a draft of this name is the new owner's.
    shutil.rmtree(draft_of(target), ignore_errors=True)


def publish(target: Path) -> None:
    """Flushes the draft folder to disk, then renames it to `target`, which must not exist."""
    _finish_draft(target)
    draft_of(target).rename(target)
    sync(target.parent)


def _finish_draft(target: Path) -> None:
    check_claim(target)
    draft = draft_of(target)
    # safetensors makes its files private. The folder's own mode shows what the umask allows.
    mode = draft.stat().st_mode & 0o666
    for path in [*draft.rglob("*"), draft]:
        if path.is_file():
            with suppress(OSError):  # Some mounts have fixed modes.
                path.chmod(mode)
        sync(path)


def remove(folder: Path, users_files: Iterable[str] = ()) -> Path | None:
    """Deletes a folder, except for `users_files`. Returns the new folder beside it that holds those, if any."""
    check_claim(folder)
    kept, names = ownership.unused_name(folder.with_name(f"kept_from_{folder.name}")), list(users_files)
    if folder.is_symlink():  # The user made it, and what it points to is theirs.
        return folder.rename(kept)
    ownership.move_files(names, folder, kept)
    # Renamed first, so that a kill cannot leave it half deleted under its real name.
    renamed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    if folder.exists():
        folder.rename(renamed)
        shutil.rmtree(renamed, ignore_errors=True)
    return kept if names else None


def _replace_keeping_users_files(target: Path) -> None:
    """Puts the draft in place. Each file that the user added or edited stays in `target`, or moves beside it."""
    draft = draft_of(target)
    old, new = (
        ownership.read_manifest(target),
        ownership.add_to_manifest(draft, ownership.files_in(draft), {}),
    )
    theirs = ownership.users_files(target, old, new)
    has_same_weights = all(old.get(name) == new[name] for name in new if name.endswith(_WEIGHT_SUFFIXES))

    def stays(name: str) -> bool:
        inner = [] if name.startswith(".") else ownership.files_in(target / name)
        # Converted from earlier weights, it would pass for the new ones.
        if any(each.endswith(_WEIGHT_SUFFIXES) for each in (name, *inner)):
            return has_same_weights and name not in new
        return name not in new or old.get(name) == new[name]  # An edit stays if our version has not changed.

    staying = list(filter(stays, theirs))
    _finish_draft(target)
    kept = remove(target, theirs)
    draft.rename(target)
    if kept is not None:
        if staying:
            ownership.move_files(staying, kept, target)
            logger.info(f"Left as they were in {target}: {', '.join(staying)}.")
        if len(staying) < len(theirs):
            logger.info(f"What else {target} held, and may be yours, is now in {kept}.")
        else:
            shutil.rmtree(kept)
    sync(target.parent)


@contextmanager
def writing(target: Path, hint: str) -> Iterator[None]:
    """Turns a failed write into a `UserError` with `hint`, and deletes the draft to free its space."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        _remove_draft(target)
        raise UserError(f"Cannot write {target}: {first_line(error)}.\n{hint}") from error


@contextmanager
def atomic_folder(target: Path, hint: str, disposable: bool = False) -> Iterator[Path]:
    """Yields a draft that then replaces `target`, with a manifest of its files.

    A `disposable` folder is one that users never open, such as a token cache. It is replaced whole.
    """
    check_claim(named := target)
    if target.is_symlink():  # It may lead to the only disk that outlasts a rented machine.
        target = target.resolve()
    with writing(target, hint):
        draft = start_draft(target)
        try:
            yield draft
            check_claim(named)
        except BaseException:
            _remove_draft(target)
            raise
        if disposable:
            remove(target)
            publish(target)
        else:
            _replace_keeping_users_files(target)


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

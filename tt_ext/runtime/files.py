"""Atomic writes, to the folders that this process has claimed, that replace only the files that tt_ext wrote.

After a kill or a full disk, a file or folder is either complete or absent.
Nothing here writes to a folder that this process has lost, or deletes a file that the user put into one of ours.
"""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from tt_ext.errors import UserError, first_line
from tt_ext.runtime.logging import logger

MANIFEST = ".tt_ext_files.json"
_MANIFEST_VERSION = 1

_Checksums = dict[str, str]  # by a file's path inside its folder

_owner_files: list[Path] = []  # one inside each folder that this process has claimed
_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json", ".gguf", ".bin", ".pt", ".pth", ".onnx")


class FolderLost(UserError):
    """A claimed folder was deleted, or another process has taken it over."""


@contextmanager
def owning(owner_file: Path) -> Iterator[None]:
    """Inside the block, `check_claim` refuses the folder of `owner_file` once that file is gone."""
    _owner_files.append(owner_file := owner_file.absolute())
    try:
        yield
    finally:
        _owner_files.remove(owner_file)


def is_claimed_here(folder: Path) -> bool:
    return any(file.parent.resolve() == folder.resolve() and file.exists() for file in _owner_files)


def check_claim(path: Path) -> None:
    """Call it before changing `path`. Paths outside the claimed folders always pass."""
    for file in _owner_files:
        if path.absolute().is_relative_to(file.parent):
            try:
                file.open("rb").close()  # NFS may answer a `stat` from its cache, but not an `open`.
            except (FileNotFoundError, NotADirectoryError):
                raise FolderLost(
                    f"{file.parent} was deleted, moved or taken over by another process, so this one stops and "
                    "writes nothing more there. Run one process for each folder."
                ) from None
            except OSError:
                continue  # The write that follows reports a failing disk.


def checksum(*files: Path) -> str:
    """Of their contents, one after another."""
    digest: Any = xxhash.xxh3_128()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()


def _files_in(folder: Path) -> list[str]:
    """Every file and link at any depth, but not the manifest."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {MANIFEST})


def read_manifest(folder: Path) -> _Checksums:
    """What tt_ext wrote into the folder. With no readable manifest, no file counts as ours."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    return {}


def add_to_manifest(folder: Path, names: Iterable[str], known: _Checksums) -> _Checksums:
    files = known | {name: checksum(folder / name) for name in names}
    record = {"format_version": _MANIFEST_VERSION, "files": files}
    draft = folder / f"{MANIFEST}.partial"
    draft.unlink(missing_ok=True)
    draft.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    draft.replace(folder / MANIFEST)
    return files


def users_files(folder: Path, *manifests: _Checksums) -> list[str]:
    """The files whose content none of the manifests has under that name: the user added or edited them.

    A folder that holds nothing of ours, such as .git, counts as one file, so that it stays in one piece.
    """
    our_tops = {name.partition("/")[0] for manifest in manifests for name in manifest} | {MANIFEST}

    def is_ours(name: str) -> bool:
        ours = {manifest[name] for manifest in manifests if name in manifest}
        return bool(ours) and not (folder / name).is_symlink() and checksum(folder / name) in ours

    added = sorted(path.name for path in folder.glob("*") if path.name not in our_tops)
    return added + [n for n in _files_in(folder) if n.partition("/")[0] in our_tops and not is_ours(n)]


def unused_name(path: Path) -> Path:
    """`path`, or if that is taken, the same with a number before its suffix."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(
        each for each in itertools.chain([path], numbered) if not (each.exists() or each.is_symlink())
    )


def _move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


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
            path = unused_name(path.with_stem(f"{path.stem}.new"))
            logger.info(f"{folder / name} stays as it is. This export's own is {path.name}.")
        write_text(path, text)
    add_to_manifest(folder, [path.name], read_manifest(folder))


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
    kept, names = unused_name(folder.with_name(f"kept_from_{folder.name}")), list(users_files)
    if folder.is_symlink():  # The user made it, and what it points to is theirs.
        return folder.rename(kept)
    _move_files(names, folder, kept)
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
    old, new = read_manifest(target), add_to_manifest(draft, _files_in(draft), {})
    theirs = users_files(target, old, new)
    has_same_weights = all(old.get(name) == new[name] for name in new if name.endswith(_WEIGHT_SUFFIXES))

    def stays(name: str) -> bool:
        inner = [] if name.startswith(".") else _files_in(target / name)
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
            _move_files(staying, kept, target)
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
def atomic_file(target: Path, hint: str, listed: bool = True) -> Iterator[Path]:
    """Yields a path, in a draft folder of its own, whose file then becomes `target`.

    If it is `listed`, the manifest of its folder records it, so that the next one may replace it. A file that the
    manifest does not have is the user's, and moves aside.
    """
    check_claim(named := target)
    if target.is_symlink():
        target = target.resolve()
    with writing(target, hint):
        file = start_draft(target) / target.name
        try:
            yield file
            check_claim(named)
            sync(file)
            manifest = read_manifest(named.parent) if listed else {}
            is_ours = target.is_file() and (
                not target.stat().st_size or checksum(target) in (manifest.get(named.name), checksum(file))
            )
            if target.exists() and not is_ours:
                kept = target.rename(unused_name(target.with_name(f"kept_{target.name}")))
                logger.info(f"{target} was not as tt_ext wrote it, so it is now {kept.name}.")
            file.replace(target)
            if listed:
                add_to_manifest(named.parent, [named.name], manifest)
            sync(target.parent)
        finally:
            _remove_draft(target)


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

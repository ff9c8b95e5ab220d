"""Which folders this process may write to, and which files in a folder tt_ext wrote."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from tt_ext.errors import UserError

MANIFEST = ".tt_ext_files.json"
_MANIFEST_VERSION = 1

Checksums = dict[str, str]  # by a file's path inside its folder

_owner_files: list[Path] = []  # one inside each folder that this process has claimed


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


def checksum(file: Path) -> str:
    new_digest: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, new_digest).hexdigest()


def files_in(folder: Path) -> list[str]:
    """Every file and link at any depth, but not the manifest."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted({path.relative_to(folder).as_posix() for path in paths} - {MANIFEST})


def read_manifest(folder: Path) -> Checksums:
    """What tt_ext wrote into the folder. With no readable manifest, no file counts as ours."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    return {}


def add_to_manifest(folder: Path, names: Iterable[str], known: Checksums) -> Checksums:
    files = known | {name: checksum(folder / name) for name in names}
    record = {"format_version": _MANIFEST_VERSION, "files": files}
    draft = folder / f"{MANIFEST}.partial"
    draft.unlink(missing_ok=True)
    draft.write_text(json.dumps(record, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    draft.replace(folder / MANIFEST)
    return files


def users_files(folder: Path, *manifests: Checksums) -> list[str]:
    """The files whose content none of the manifests has under that name: the user added or edited them.

    A folder that holds nothing of ours, such as .git, counts as one file, so that it stays in one piece.
    """
    our_tops = {name.partition("/")[0] for manifest in manifests for name in manifest} | {MANIFEST}

    def is_ours(name: str) -> bool:
        ours = {manifest[name] for manifest in manifests if name in manifest}
        return bool(ours) and not (folder / name).is_symlink() and checksum(folder / name) in ours

    added = sorted(path.name for path in folder.glob("*") if path.name not in our_tops)
    return added + [n for n in files_in(folder) if n.partition("/")[0] in our_tops and not is_ours(n)]


def unused_name(path: Path) -> Path:
    """`path`, or if that is taken, the same with a number before its suffix."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(2))
    return next(
        each for each in itertools.chain([path], numbered) if not (each.exists() or each.is_symlink())
    )


def move_files(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)

"""Claims `output_dir`, so that no run overwrites another, and keeps old exports from passing for new ones."""

import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

EXPORTS = ("final", "adapter", "final.gguf")
_OWNER = ".tt_ext_owner_"  # and a random id


@contextmanager
def claimed(folder: Path, world: World) -> Iterator[None]:
    """One process at a time may write to the folder, and every rank must see it."""
    with ExitStack() as stack:

        def claim() -> Path:
            with files.writing(folder, "Choose another folder."):
                # A lock does not exclude the process that holds it.
                if files.is_claimed_here(folder) or not stack.enter_context(
                    files.locked(folder / ".lock", wait=False)
                ):
                    raise UserError(f"Another run is using {folder}. Stop it, or choose another folder.")
                # Where the file system has no locks, this is what stops an earlier owner.
                for earlier in folder.glob(f"{_OWNER}*"):
                    earlier.unlink(missing_ok=True)
                (file := folder / f"{_OWNER}{uuid.uuid4().hex}").touch()
            if world.size == 1:  # After an error, other ranks would take its absence for the cause.
                stack.callback(_release, file)
            return file

        owner_file = world.on_main(claim)
        if not all(seen := world.gather(owner_file.exists())):
            raise UserError(
                f"Rank {seen.index(False)} cannot see {folder}. Use a folder that all nodes share."
            )
        with files.owning(owner_file):
            yield
        world.barrier()  # No rank may still be writing when the claim ends.
        if world.is_main:
            _release(owner_file)


def _release(owner_file: Path) -> None:
    with suppress(OSError):
        owner_file.unlink()


def exports_in(folder: Path) -> list[Path]:
    return [folder / name for name in EXPORTS if holds_something(folder / name)]


def has_model(folder: Path) -> bool:
    return bool(exports_in(folder))


def holds_something(path: Path) -> bool:
    """A job script may have made an empty file or folder there."""
    if path.is_dir():
        return any(path.iterdir())
    # A GGUF file is written through its link, which may lead to another disk.
    is_in_the_way = path.is_symlink() and path.suffix != ".gguf"
    return is_in_the_way or (path.exists() and path.stat().st_size > 0)


def rename_stale_exports(folder: Path, exported: Collection[Path], step: int | None) -> None:
    """Renames each export of `step` that was not just replaced by one of `exported`."""
    for path in exports_in(folder):
        if path not in exported:
            real = path.resolve() if path.is_symlink() and path.is_dir() else path
            is_the_runs = not path.is_file() or files.read_manifest(folder).get(path.name) == files.checksum(
                path
            )
            rename_as_of(real, step if is_the_runs else None)
            if real != path:  # The link stays, so that the next export goes to the same disk.
                real.mkdir()


def rename_unlisted_cards(folder: Path, step: int | None) -> None:
    """An export with no manifest cannot show that its model card is unedited, so that would stay, and be wrong."""
    for card in (folder / name / "README.md" for name in EXPORTS):
        if card.is_file() and not files.read_manifest(card.parent) and b"- tt_ext\n" in card.read_bytes():
            rename_as_of(card, step)


def rename_as_of(path: Path, step: int | None) -> None:
    suffix = "earlier" if step is None else f"step_{step}"
    target = files.unused_name(path.with_stem(f"{path.stem}_{suffix}"))
    with files.writing(target, "Check the folder's permissions."):
        files.check_claim(path)
        path.rename(target)
    logger.info(f"{path} is of earlier weights, so it is renamed {target.name}.")

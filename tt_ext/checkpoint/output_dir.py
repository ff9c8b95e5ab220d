"""Locks `output_dir`, so that no run overwrites another."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.utils import files, ownership

_OWNER = ".tt_ext_owner_"  # and a random id


@contextmanager
def claimed(folder: Path, world: World) -> Iterator[None]:
    """One process at a time may write to the folder, and every rank must see it."""
    with ExitStack() as stack:

        def claim() -> Path:
            with files.writing(folder, "Choose another folder."):
                # A lock does not exclude the process that holds it.
                if ownership.is_claimed_here(folder) or not stack.enter_context(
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
        with ownership.owning(owner_file):
            yield
        world.barrier()  # No rank may still be writing when the claim ends.
        if world.is_main:
            _release(owner_file)


def _release(owner_file: Path) -> None:
    with suppress(OSError):
        owner_file.unlink()


def has_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("final", "adapter"))

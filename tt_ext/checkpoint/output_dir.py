"""Locks `output_dir`, so that no run overwrites another."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.utils import files


@contextmanager
def claimed(folder: Path, world: World) -> Iterator[None]:
    """One process at a time may write to the folder, and every rank must see it."""
    lock_file = folder / ".lock"
    with ExitStack() as stack:

        def claim() -> str:
            with files.writing(folder, "Choose another folder."):
                if not stack.enter_context(files.locked(lock_file, wait=False)):
                    raise UserError(f"Another run is using {folder}. Stop it, or choose another folder.")
                (folder / (name := f".{uuid.uuid4().hex}")).touch()
            return name

        name = world.on_main(claim)
        seen = world.gather((folder / name).exists())
        world.on_main((folder / name).unlink)
        if not all(seen):
            raise UserError(
                f"Rank {seen.index(False)} cannot see {folder}. Use a folder that all nodes share."
            )
        yield


def has_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("final", "adapter"))

"""Saves the last completed step when a rank runs out of memory.

The other ranks are then waiting inside a collective that the failed rank will never join, yet a checkpoint
needs every rank's shard. So each rank has a thread that watches the launcher's store, and saves from there.
No rank can have changed its weights: an update comes after a collective that the failed rank did not reach.
"""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

import torch

from tt_ext.runtime.world import World, launcher_store

_POLL_SECONDS = 0.2


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


@contextmanager
def saving_on_out_of_memory(world: World, save: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """`save` must use only the checkpoint writer's process group. Yields what to call after each update."""
    key = world.on_main(lambda: f"out_of_memory/{uuid.uuid4().hex}")
    is_cuda, is_over = world.device.type == "cuda", threading.Event()
    updated = torch.cuda.Event() if is_cuda else None

    def watch() -> None:
        with suppress(RuntimeError):  # The store has gone with its node, and so has the job.
            while not launcher_store().check([key]):
                if is_over.wait(_POLL_SECONDS):
                    return
            # The default stream is blocked behind the collective, so the copy takes another.
            with torch.cuda.stream(torch.cuda.Stream(world.device)) if is_cuda else nullcontext():
                if updated is not None:
                    updated.synchronize()
                save()

    watcher = threading.Thread(target=watch, name="out-of-memory watcher", daemon=True)
    if world.size > 1:
        watcher.start()
    try:
        yield (lambda: None) if updated is None else updated.record
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error) and world.size > 1:
            launcher_store().set(key, "yes")
            watcher.join()
        elif is_out_of_memory(error):
            save()
        raise
    finally:
        is_over.set()

"""The training state, and how it is saved, resumed and rolled back, also when a rank runs out of memory.

The other ranks are then waiting inside a collective that the failed rank will never join, yet a checkpoint
needs every rank's shard. So each rank has a thread that watches the launcher's store, and saves from there.
No rank can have changed its weights: an update comes after a collective that the failed rank did not reach.
"""

import threading
import uuid
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from tt_ext.checkpoint.folder import Checkpoints, remove_checkpoint
from tt_ext.checkpoint.resume_point import ResumePoint, trained_shapes
from tt_ext.checkpoint.writer import CheckpointWriter, SaveFailed
from tt_ext.data.loader import Cursor
from tt_ext.errors import UserError
from tt_ext.guard.policy import Guard
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files, sharding
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, launcher_store

_MAX_FAILED_SAVES = 3  # in a row


class TrainState:
    """All that a checkpoint holds: the step, the place in the data, the weights, the optimizer and the guard."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep_last: int | None,
        student: CausalLM,
        optimizer: torch.optim.Optimizer,
        guard: Guard,
        settings: dict[str, Any],
    ) -> None:
        """`settings` are those that a resume must keep, or needs in order to build the same run."""
        self.checkpoints, self.world = checkpoints, checkpoints.world
        self.student, self.optimizer, self.guard = student, optimizer, guard
        # Taken now: during a forward pass, FSDP puts the gathered parameters in their place.
        self.trainable = student.trainable()
        self._settings: dict[str, Any] = settings | {"trained": trained_shapes(student)}
        self.step, self.cursor = 0, Cursor()
        self._writer = CheckpointWriter(checkpoints, keep_last)
        self._saved_step = 0
        self._pending: tuple[int, Future[None]] | None = None
        self._failed_saves = 0

    def resume(self, point: ResumePoint, cursor: Cursor) -> None:
        self.step = self._saved_step = point.step
        self.cursor = cursor
        self.checkpoints.load(point.step, self.trainable, self.optimizer)
        self.guard.load_state_dict(point.state["guard"])
        logger.info(f"Resuming from {point.path}.")

    @property
    def weights_version(self) -> tuple[int, int]:
        return self.guard.stats.rollbacks, self.guard.stats.updates

    @property
    def needs_saving(self) -> bool:
        return self.step != (self._pending[0] if self._pending else self._saved_step)

    def start_save(self, is_good: bool, keep: Collection[int], best: dict[str, Any]) -> None:
        """Writes in the background. Only a checkpoint that `is_good` lets the last good one be deleted."""
        self.finish_save(must_succeed=False)
        state = {
            "cursor": self.cursor.to_json(),
            "run": self._settings,
            "guard": self.guard.state_dict(),
            "is_good": is_good,
            "best": best,
        }
        future = self._writer.start(self.step, state, self.trainable, self.optimizer, keep)
        future.add_done_callback(_warn_of_failure)
        self._pending = self.step, future

    def finish_save(self, must_succeed: bool) -> None:
        """Waits for the write in progress. A failed save raises only if it must succeed, or is the third in a row."""
        if self._pending is None:
            return
        (step, future), self._pending = self._pending, None
        try:
            future.result()
        except SaveFailed as error:
            self._failed_saves += 1
            if must_succeed or self._failed_saves >= _MAX_FAILED_SAVES:
                raise UserError(f"{error} {self.resume_hint()}") from error
        else:
            self._saved_step, self._failed_saves = step, 0

    def all_ranks_can_save(self, can_save: bool) -> bool:
        """Through the writer's process group, since the training thread may be stuck in the other."""
        return all(self._writer.world.gather(can_save))

    def non_finite_tensor(self) -> str | None:
        local_names = [name for name, p in self.trainable.items() if not is_finite(sharding.local(p))]
        return next((names[0] for names in self.world.gather(local_names) if names), None)

    def load_weights(self, step: int, with_optimizer: bool) -> None:
        """Loads a checkpoint's weights. Step 0 gives the initial ones."""
        if step:
            self.checkpoints.load(step, self.trainable, self.optimizer if with_optimizer else None)
            return
        self.student.reset(self._settings["seed"])
        if with_optimizer:
            self.optimizer.state.clear()

    def roll_back(self, target: int, keep: Collection[int]) -> None:
        """Weights and optimizer go back. The step and the data go on, so the same path is not taken twice."""
        updates = self.guard.stats.updates
        self.load_weights(target, with_optimizer=True)
        self.guard.rewind(self.checkpoints.state(target)["guard"] if target else None)
        self.world.on_main(lambda: self._remove_after(target, keep))
        self._saved_step = target
        source = f"the weights of step {target}" if target else "the initial weights"
        logger.warning(
            f"the weights had diverged at step {self.step}, so the run goes back to {source}, and loses "
            f"{updates - self.guard.stats.updates:,} updates. If it happens again, lower optimizer.lr."
        )

    def resume_hint(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet; add resume_from_checkpoint=True to start again in the same folder."
        return f"Add resume_from_checkpoint=True to go on from {self.checkpoints.path(self._saved_step)}."

    def _remove_after(self, target: int, keep: Collection[int]) -> None:
        """Removes later checkpoints. The newest is only renamed, in case the user disagrees with the guard."""
        checkpoints = self.checkpoints
        abandoned = [
            checkpoints.path(step) for step in checkpoints.steps() if step > target and step not in keep
        ]
        if abandoned:
            files.check_claim(checkpoints.folder)
            earlier = checkpoints.folder.glob("diverged_step_*")
            for folder in [
                *(x for x in earlier if x.name.rpartition("_step_")[2].isdigit()),
                *abandoned[:-1],
            ]:
                remove_checkpoint(folder)
            abandoned[-1].rename(abandoned[-1].with_name(f"diverged_{abandoned[-1].name}"))


def _warn_of_failure(future: Future[None]) -> None:
    """Warns as soon as the write fails: `finish_save` may not be called for another half hour."""
    if isinstance(error := future.exception(), SaveFailed):
        logger.warning(f"{error} Earlier checkpoints are intact.")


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

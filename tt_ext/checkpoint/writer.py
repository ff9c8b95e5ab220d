"""Writes checkpoints on a background thread, so that training waits only for a copy to host memory."""

import re
import shutil
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException

from tt_ext.checkpoint.folder import (
    CHECKSUMS_FILE,
    FORMAT_VERSION,
    Checkpoints,
    cause_of,
    checksums_of,
    remove_checkpoint,
    tensors_to_store,
)
from tt_ext.runtime import files, sharding
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.files import FolderLost
from tt_ext.runtime.world import gloo_group

T = TypeVar("T")

_LEFTOVER = re.compile(r"\.(diverged_)?step_\d+\.(partial|removed)")  # of a process that was killed


class SaveFailed(Exception):
    """Raised on all ranks alike. Earlier checkpoints are untouched."""


class CheckpointWriter:
    """Every rank makes one, and makes the same calls."""

    def __init__(self, checkpoints: Checkpoints, keep_last: int | None) -> None:
        self.checkpoints, self.keep_last = checkpoints, keep_last
        self.world = world = checkpoints.world
        if world.mesh is not None:
            # A process group of its own: its collectives interleave with those of the training thread.
            self.world = replace(world, cpu_group=gloo_group("checkpoints"))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")

    def start(
        self,
        step: int,
        state: dict[str, Any],
        trainable: dict[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        keep: Collection[int],
    ) -> Future[None]:
        """Returns once the tensors are copied. Checkpoints in `keep` stay, however old they are."""
        tensors, slots = tensors_to_store(trainable, optimizer)
        copies = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
        record = {"format_version": FORMAT_VERSION, "step": step, **state, "optimizer_slots": slots}
        return self._thread.submit(self._write, step, record, copies, keep)

    def _write(
        self, step: int, record: dict[str, Any], tensors: dict[str, Tensor], keep: Collection[int]
    ) -> None:
        world, target = self.world, self.checkpoints.path(step)
        draft = files.draft_of(target)
        weights = {name: sharding.local(x) for name, x in tensors.items() if name.startswith("model.")}
        if bad := next(filter(None, world.gather([n for n, x in weights.items() if not is_finite(x)])), None):
            raise SaveFailed(f"No checkpoint at step {step}: {bad[0].removeprefix('model.')} is not finite.")
        try:
            self._on_all(lambda: world.is_main and self._start_draft(target))
            # No copying ahead: that would use a CUDA stream, on this thread's default GPU.
            storage = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(
                tensors, storage_writer=storage, process_group=world.cpu_group, no_dist=world.mesh is None
            )
            by_rank = self._on_all(lambda: checksums_of(draft.glob(f"__{world.rank}_*.distcp")))
            self._on_all(lambda: world.is_main and self._publish(target, record, by_rank, keep))
        except (OSError, CheckpointException) as error:
            files.check_claim(target)
            if world.is_main:
                shutil.rmtree(draft, ignore_errors=True)
            raise SaveFailed(f"Cannot write {target}: {cause_of(error)}. Free some space.") from error
        finally:
            tensors.clear()  # A stored traceback would keep the copies alive.

    def _on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A disk error on one rank is raised on all, so that none is left waiting."""
        result: T | OSError | FolderLost
        try:
            result = work()
        except (OSError, FolderLost) as error:
            result = error
        results: list[Any] = self.world.gather(result)
        if failure := next((found for found in results if isinstance(found, Exception)), None):
            raise failure
        return results

    def _start_draft(self, target: Path) -> bool:
        files.check_claim(target)
        for leftover in target.parent.glob(".*step_*"):
            if _LEFTOVER.fullmatch(leftover.name):
                shutil.rmtree(leftover, ignore_errors=True)
        return files.start_draft(target).is_dir()

    def _publish(
        self, target: Path, record: dict[str, Any], by_rank: list[dict[str, str]], keep: Collection[int]
    ) -> bool:
        draft, checkpoints = files.draft_of(target), self.checkpoints
        files.write_json(draft / "state.json", record)
        checksums = checksums_of([draft / "state.json", draft / ".metadata"])
        files.write_json(
            draft / CHECKSUMS_FILE, checksums | {k: v for found in by_rank for k, v in found.items()}
        )
        remove_checkpoint(target)
        files.publish(target)
        protected = {*keep, checkpoints.last_good_step()}
        for step in checkpoints.steps()[: -self.keep_last] if self.keep_last else ():
            if step not in protected:
                remove_checkpoint(checkpoints.path(step))
        return True

"""How far a run has come: resumed, saved and rolled back."""

import dataclasses
import json
import secrets
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from tt_ext.checkpoint.output_dir import has_model
from tt_ext.checkpoint.resume import FORMAT_VERSION, Checkpoints
from tt_ext.checkpoint.writer import CheckpointWriter, SaveFailed
from tt_ext.config.schema import Component, Config
from tt_ext.data.loader import Cursor
from tt_ext.data.prepare import Data
from tt_ext.distributed import shards
from tt_ext.errors import UserError
from tt_ext.guard.policy import Guard
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.models.torchtune.loading import is_finite
from tt_ext.training.optimizer import Optimizing
from tt_ext.utils import files
from tt_ext.utils.logging import logger

_HEALTHY_STEPS_KEPT = 3
_MOST_FAILED_SAVES = 3  # in a row
_MUST_MATCH = {
    "data": "the data, or how it is tokenised, packed or held out,",
    "shuffle": "shuffle",
    "seed": "seed",
    "optimizer": "optimizer._component_",
    "trained": "the set of trained tensors (model.lora_rank and its kin)",
    "student": "the student's pretrained weights",
}


def find_resume_state(checkpoints: Checkpoints) -> dict[str, Any]:
    """The state.json of the newest intact checkpoint. Empty if the run must start from step 0."""
    step, damaged = checkpoints.newest_intact()
    if step is None and damaged and has_model(checkpoints.folder.parent):
        newest = max(damaged)
        files.read_versioned(
            checkpoints.path(newest) / "state.json", FORMAT_VERSION
        )  # Perhaps it is too new.
        raise UserError(
            f"Cannot load {checkpoints.path(newest)}: {damaged[newest]}. No older checkpoint is intact, and "
            "starting again would replace the exported model. Restore that folder, or choose another output_dir."
        )
    state = {} if step is None else checkpoints.state(step)
    for number, cause in damaged.items():
        checkpoints.set_aside(number, cause)
    if step is None:
        logger.info(f"No checkpoint in {checkpoints.folder} yet: starting from step 0.")
    return state


class RunState:
    """Knows where the run starts as soon as it is made. `attach` gives it the loaded parts."""

    def __init__(
        self,
        config: Config,
        checkpoints: Checkpoints,
        resumed: dict[str, Any],
        data: Data,
        student: Model,
        revisions: dict[str, str],
    ) -> None:
        self.checkpoints, self.world, self.student = checkpoints, checkpoints.world, student
        self._resumed = resumed
        self.step: int = resumed.get("step", 0)
        self.cursor = Cursor(**resumed.get("cursor", {}))
        # Where the last few healthy steps took their batches, oldest first. The guard scores weights on them.
        self.healthy_cursors = deque(
            (Cursor(**cursor) for cursor in resumed.get("healthy_cursors", ())), _HEALTHY_STEPS_KEPT
        )
        seed = resumed.get("run", {}).get("seed") if config.seed is None else config.seed
        self.seed: int = self.world.on_main(lambda: secrets.randbits(32)) if seed is None else seed
        self._run: dict[str, Any] = {
            "data": data.train.digest,
            "shuffle": config.shuffle,
            "seed": self.seed,
            "optimizer": config.optimizer["_component_"].rpartition(".")[2],
            "labels_version": data.labels_version,
            "revisions": revisions,
            "model": student.identity(),
        }
        self._check_same_run()
        self._writer = CheckpointWriter(checkpoints, config.keep_last_n_checkpoints)
        self._saved_step = self.step
        self._pending: tuple[int, Future[None]] | None = None
        self._failed_saves = 0

    def attach(self, optimizing: Optimizing, guard: Guard) -> None:
        self.optimizer, self.guard = optimizing.optimizer, guard
        # Taken now: during a forward pass, FSDP puts the gathered parameters in their place.
        self.trained = self.student.trained()
        shapes = {name: list(parameter.shape) for name, parameter in self.trained.items()}
        self._run |= {"trained": shapes, "student": self.student.weights.fingerprint}
        self._run["train_token_ids"] = self.student.train_token_ids
        self._check_same_run()
        if self._resumed:
            self.checkpoints.load(self.step, self.trained, self.optimizer)
            optimizing.advance(self.step)
            guard.load_state_dict(self._resumed["guard"])
            logger.info(f"Resuming from {self.checkpoints.path(self.step)}.")

    @property
    def weights_version(self) -> tuple[int, int]:
        return self.guard.stats.rollbacks, self.guard.stats.updates

    @property
    def needs_saving(self) -> bool:
        return self.step != (self._pending[0] if self._pending else self._saved_step)

    def start_save(self, is_good: bool, keep: Collection[int]) -> None:
        """Writes in the background. Only a checkpoint that `is_good` lets the last good one be deleted."""
        self.finish_save(must_succeed=False)
        state = {
            "cursor": dataclasses.asdict(self.cursor),
            "healthy_cursors": [dataclasses.asdict(cursor) for cursor in self.healthy_cursors],
            "run": self._run,
            "guard": self.guard.state_dict(),
            "is_good": is_good,
        }
        future = self._writer.start(self.step, state, self.trained, self.optimizer, keep)
        future.add_done_callback(_warn_of_failure)
        self._pending = self.step, future

    def finish_save(self, must_succeed: bool) -> None:
        """Waits for the write in progress. Training outlasts a disk that is full for a while, but not for good."""
        if self._pending is None:
            return
        (step, future), self._pending = self._pending, None
        try:
            future.result()
        except SaveFailed as error:
            self._failed_saves += 1
            if must_succeed or self._failed_saves >= _MOST_FAILED_SAVES:
                raise UserError(f"{error} {self.how_to_go_on()}") from error
        else:
            self._saved_step, self._failed_saves = step, 0

    def all_ranks_can_save(self, can_save: bool) -> bool:
        """Through the writer's process group, since the training thread may be stuck in the other."""
        return all(self._writer.world.gather(can_save))

    def non_finite_tensor(self) -> str | None:
        mine = [name for name, p in self.trained.items() if not is_finite(shards.local(p))]
        return next((names[0] for names in self.world.gather(mine) if names), None)

    def load_weights(self, step: int, with_optimizer: bool) -> None:
        """Of a checkpoint, or the initial ones for step 0."""
        if step:
            self.checkpoints.load(step, self.trained, self.optimizer if with_optimizer else None)
            return
        self.student.forget_training(self.seed)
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

    def check_lora_scale(self, recorded: Component, now: Component) -> None:
        """For format version 1, whose checkpoints do not describe the model, so that run.json must."""
        before, after = (
            block.get("lora_alpha") or 2 * (block.get("lora_rank") or 0) for block in (recorded, now)
        )
        if recorded.get("lora_rank") == now.get("lora_rank") and before != after:
            cause = f"model.lora_alpha has changed: it was {before}, and is {after}"
            raise refusal_to_resume(self.checkpoints.path(self.step), cause)

    def how_to_go_on(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet; add resume_from_checkpoint=True to start again in the same folder."
        return f"Add resume_from_checkpoint=True to go on from {self.checkpoints.path(self._saved_step)}."

    def _remove_after(self, target: int, keep: Collection[int]) -> None:
        for step in self.checkpoints.steps():
            if step > target and step not in keep:
                files.remove(self.checkpoints.path(step))

    def _check_same_run(self) -> None:
        recorded = self._resumed.get("run", {})
        for key, description in _MUST_MATCH.items():
            if key in recorded and key in self._run and recorded[key] != self._run[key]:
                raise refusal_to_resume(self.checkpoints.path(self.step), f"{description} has changed")
        now = json.loads(files.to_json(self._run["model"]))
        for key, value in recorded.get("model", {}).items():
            if key in now and now[key] != value:
                values = f": it was {value}, and is {now[key]}" if len(str(value)) < 80 else ""
                raise refusal_to_resume(self.checkpoints.path(self.step), f"{key} has changed{values}")


def refusal_to_resume(checkpoint: Path, cause: str) -> UserError:
    return UserError(
        f"Cannot resume from {checkpoint}: {cause}. "
        "Put it back as it was (run.json has that config), or start anew in another output_dir."
    )


def _warn_of_failure(future: Future[None]) -> None:
    """At once: the next save, which waits for this one, may be half an hour away."""
    if isinstance(error := future.exception(), SaveFailed):
        logger.warning(f"{error} Earlier checkpoints are intact.")

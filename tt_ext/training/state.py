"""How far a run has come: saved, resumed and rolled back."""

import dataclasses
import secrets
from typing import Any

from tt_ext.checkpoint.resume import Checkpoints
from tt_ext.config.schema import Config
from tt_ext.data.stream import Cursor
from tt_ext.errors import UserError
from tt_ext.guard.policy import Guard
from tt_ext.models import shards
from tt_ext.models.loading import is_finite
from tt_ext.models.model import Model
from tt_ext.runtime.console import say, warn
from tt_ext.training.optimizing import Optimizing

_MUST_MATCH = {
    "data": "the data, or how it is tokenised, packed or held out,",
    "shuffle": "shuffle",
    "seed": "seed",
    "optimizer": "optimizer._component_",
    "trained": "the set of trained tensors (model.lora_rank and its kin)",
    "student": "the student's pretrained weights",
}


class RunState:
    """Knows where the run starts as soon as it is made. `attach` gives it the loaded parts."""

    def __init__(self, config: Config, checkpoints: Checkpoints, data_digest: str, student: Model) -> None:
        self.checkpoints, self.world, self.student = checkpoints, checkpoints.world, student
        saved = self.world.on_first(checkpoints.steps) if config.resume_from_checkpoint else []
        self._record: dict[str, Any] = checkpoints.state(saved[-1]) if saved else {}
        if config.resume_from_checkpoint and not saved:
            say(f"No checkpoint in {checkpoints.folder} yet: starting from step 0.")
        self.step: int = self._record.get("step", 0)
        self.cursor = Cursor(**self._record.get("cursor", {}))
        self._saved_step = self.step
        seed = self._record.get("run", {}).get("seed") if config.seed is None else config.seed
        self.seed: int = self.world.on_first(lambda: secrets.randbits(32)) if seed is None else seed
        self._run = {
            "data": data_digest,
            "shuffle": config.shuffle,
            "seed": self.seed,
            "optimizer": config.optimizer["_component_"].rpartition(".")[2],
        }
        self._check_same_run()

    def attach(self, optimizing: Optimizing, guard: Guard) -> None:
        self.optimizer, self.guard = optimizing.optimizer, guard
        shapes = {name: list(parameter.shape) for name, parameter in self.student.trained().items()}
        self._run |= {"trained": shapes, "student": self.student.weights.fingerprint}
        self._check_same_run()
        if self._record:
            self.checkpoints.load(self.step, self.student.trained(), self.optimizer)
            optimizing.advance(self.step)
            guard.load_state_dict(self._record["guard"])
            say(f"Resuming from {self.checkpoints.path(self.step)}.")

    @property
    def weights_version(self) -> tuple[int, int]:
        return self.guard.tally.rollbacks, self.guard.tally.updates

    def save(self) -> None:
        if self.step == self._saved_step:
            return
        if name := self.non_finite_tensor():
            warn(f"no checkpoint at step {self.step}: {name} is not finite.")
            return
        state = {
            "cursor": dataclasses.asdict(self.cursor),
            "run": self._run,
            "guard": self.guard.state_dict(),
        }
        self.checkpoints.save(self.step, state, self.student.trained(), self.optimizer)
        self._saved_step = self.step

    def non_finite_tensor(self) -> str | None:
        mine = [name for name, p in self.student.trained().items() if not is_finite(shards.local(p))]
        return next((names[0] for names in self.world.gather(mine) if names), None)

    def roll_back(self) -> int:
        """Weights and optimizer go back. The step and the data go on, so the same path is not walked twice."""
        tally = self.guard.tally
        for step in reversed(self.world.on_first(self.checkpoints.steps)):
            saved = self.checkpoints.state(step)["guard"]["tally"]
            # A checkpoint that led straight back here, with no good step between, was already spoiled.
            was_tried = step in tally.distrusted and saved["updates"] >= tally.updates
            if not saved["streak"] and not was_tried:
                self.checkpoints.load(step, self.student.trained(), self.optimizer)
                tally.updates = saved["updates"]
                tally.distrusted.append(step)
                break
        else:
            self.student.forget_training(self.seed)
            self.optimizer.state.clear()
            step, tally.updates = 0, 0
        warn(
            f"several bad steps in a row: back to the weights of step {step}, going on with step {self.step + 1}."
        )
        return step

    def how_to_go_on(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet; add resume_from_checkpoint=True to start again in the same folder."
        return f"Add resume_from_checkpoint=True to go on from {self.checkpoints.path(self._saved_step)}."

    def _check_same_run(self) -> None:
        for key, value in self._run.items() if self._record else ():
            if self._record["run"][key] != value:
                raise UserError(
                    f"Cannot resume from {self.checkpoints.path(self.step)}: {_MUST_MATCH[key]} has changed. "
                    "Put it back as it was (run.json has that config), or start anew in another output_dir."
                )

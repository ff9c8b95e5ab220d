"""Which checkpoint a run resumes from, and which of its settings must not have changed."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.checkpoint.folder import FORMAT_VERSION, Checkpoints
from tt_ext.checkpoint.output_dir import has_model
from tt_ext.config.schema import Component, Config
from tt_ext.data.loader import Cursor
from tt_ext.data.prepare import Data
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.utils import files
from tt_ext.utils.logging import logger

_MUST_MATCH = {
    "data": "the data, its teacher_prompt, or how it is tokenised, packed or held out,",
    "shuffle": "shuffle",
    "seed": "seed",
    "optimizer": "optimizer._component_",
    "trained": "the set of trained tensors (model.lora_rank, or LoRA's target modules)",
    "student": "the student's pretrained weights",
}


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    state: dict[str, Any]  # its state.json
    model_block: Component | None = None  # from run.json, for format version 1

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def cursor(self) -> Cursor:
        return Cursor.from_json(self.state["cursor"])

    def check_same_run(self, now: dict[str, Any]) -> None:
        """Compares the keys that both have, since some are known only once the student is loaded."""
        recorded = self.state["run"]
        for key, description in _MUST_MATCH.items():
            if key in recorded and key in now and recorded[key] != now[key]:
                raise self._refusal(f"{description} has changed")
        model = json.loads(files.to_json(now["model"]))
        for key, value in recorded.get("model", {}).items():
            if key in model and model[key] != value:
                values = f": it was {value}, and is {model[key]}" if len(str(value)) < 80 else ""
                raise self._refusal(f"{key} has changed{values}")

    def check_lora_scale(self, now: Component) -> None:
        """A checkpoint of format version 1 does not describe its model, so run.json has to."""
        earlier = self.model_block
        if (
            self.state["format_version"] > 1
            or earlier is None
            or earlier.get("lora_rank") != now.get("lora_rank")
        ):
            return
        before, after = (
            block.get("lora_alpha") or 2 * (block.get("lora_rank") or 0) for block in (earlier, now)
        )
        # A value from the environment is stored as text, and cannot be compared.
        if not isinstance(before, str) and before != after:
            raise self._refusal(f"model.lora_alpha has changed: it was {before}, and is {after}")

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"Cannot use the checkpoint {self.path}: {cause}. "
            "Put it back as it was (run.json has that config), or start anew in another output_dir."
        )


def settings_to_keep(config: Config, data: Data, student: CausalLM, seed: int) -> dict[str, Any]:
    """The part of a checkpoint's `run` entry that is known before the weights load."""
    return {
        "data": data.train.digest,
        "shuffle": config.shuffle,
        "seed": seed,
        "optimizer": config.optimizer["_component_"].rpartition(".")[2],
        "model": student.identity(),
    }


def find_resume_point(checkpoints: Checkpoints) -> ResumePoint | None:
    """The newest intact checkpoint, or None if the run must start from step 0. Damaged ones are set aside."""
    step, damaged = checkpoints.newest_intact()
    if step is None and damaged and has_model(checkpoints.folder.parent):
        newest = checkpoints.path(max(damaged))
        files.read_versioned(newest / "state.json", FORMAT_VERSION)  # It raises if the format is too new.
        raise UserError(
            f"Cannot load {newest}: {damaged[max(damaged)]}. No older checkpoint is intact, and starting again "
            "would replace the exported model. Restore that folder, or choose another output_dir."
        )
    # Read before anything is renamed: this refuses a format that is too new.
    found = None if step is None else ResumePoint(checkpoints.path(step), checkpoints.state(step))
    for number, cause in damaged.items():
        checkpoints.set_aside(number, cause)
    if found is None:
        logger.info(f"No checkpoint in {checkpoints.folder} yet: starting from step 0.")
    return found

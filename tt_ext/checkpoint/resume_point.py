"""Which checkpoint a run resumes from, and which of its settings must not have changed."""

import json
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tt_ext.checkpoint.folder import FORMAT_VERSION, Checkpoints
from tt_ext.checkpoint.output_dir import has_model, holds_something
from tt_ext.config.blocks import TrainingConfig
from tt_ext.config.schema import Component, QatConfig
from tt_ext.data.identity import Comparison, DataIdentity, compare
from tt_ext.data.loader import Cursor
from tt_ext.data.prepare import Data
from tt_ext.errors import UserError
from tt_ext.models.build import backbone_of_tensors
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_MUST_MATCH = {"shuffle": "shuffle", "seed": "seed", "optimizer": "optimizer._component_"}


@dataclass(frozen=True)
class ResumePoint:
    path: Path
    state: dict[str, Any]  # its state.json
    record: dict[str, Any] = field(default_factory=dict)  # the run's run.json, unless that is lost

    @property
    def step(self) -> int:
        return self.state["step"]

    @property
    def data(self) -> DataIdentity:
        return DataIdentity.from_run(self.record, self.state["run"]["data"])

    @property
    def student(self) -> ModelIdentity:
        return ModelIdentity.from_json(self.state["run"].get("student") or {})

    @property
    def backbone(self) -> str:
        """The student's. Its tensors have other names on the other backbone, so a resume must use this one."""
        run = self.state["run"]
        return run.get("backbone") or backbone_of_tensors(run["trained"])

    @property
    def qat(self) -> QatConfig:
        return QatConfig(**self.state["run"].get("qat", {}))

    def check_settings(self, config: TrainingConfig, student: CausalLM, seed: int) -> None:
        """What can be checked without the student's weights."""
        recorded, now = self.state["run"], settings_to_keep(config, student, seed)
        for key, description in _MUST_MATCH.items():
            if recorded[key] != now[key]:
                raise self._refusal(f"{description} has changed")
        if self.qat != student.config.qat:
            was = " ".join(f"qat.{key}={'null' if x is None else x}" for key, x in asdict(self.qat).items())
            raise self._refusal(f"qat has changed: it was {was}", self._how_to_keep_the_training())
        self._check_model_settings(student)

    def check_student(self, student: CausalLM, world: World) -> None:
        """Refuses a loaded student on which the checkpoint's tensors would mean something else."""
        self._check_model_settings(student)
        if self.state["run"]["trained"] != trained_shapes(student):
            raise self._refusal(
                "the set of trained tensors (model.lora_rank, or LoRA's target modules) has changed"
            )
        now = identify(student.config, world, student.weights, known=self.student)
        if differences := self.student.differences(now, "student"):
            raise self._refusal(f"the student's pretrained model has changed ({'; '.join(differences)})")

    def compare_data(self, data: Data) -> Comparison:
        """Refuses other data. The same rows pass, even if today's rules give them other tokens."""
        comparison = compare(self.data, data.identity, Cursor.from_json(self.state["cursor"]))
        if comparison.verdict == "other":
            raise self._refusal(comparison.message, self._how_to_keep_the_training())
        return comparison

    def _check_model_settings(self, student: CausalLM) -> None:
        recorded, now = self.state["run"].get("model", {}), json.loads(files.to_json(student.identity()))
        for key, value in recorded.items():
            # The identity compares config.json better: it accepts a model that transformers has saved again.
            is_covered = key.startswith("config.json: ") and self.student.config is not None
            if key in now and now[key] != value and not is_covered:
                values = f": it was {value}, and is {now[key]}" if len(str(value)) < 80 else ""
                raise self._refusal(f"{key} has changed{values}")
        # A checkpoint that does not record the setting is older than QLoRA.
        if student.config.component.get("quantize") and "model.quantize" not in recorded:
            raise self._refusal("it was trained without model.quantize")
        if self.state["format_version"] == 1 and self.record:
            self._check_lora_scale(self.record["config"]["model"], student.config.component)

    def _check_lora_scale(self, earlier: Component, now: Component) -> None:
        """A checkpoint of format version 1 does not describe its model, so run.json has to."""
        if earlier.get("lora_rank") != now.get("lora_rank"):
            return
        before, after = (
            block.get("lora_alpha") or 2 * (block.get("lora_rank") or 0) for block in (earlier, now)
        )
        # A value from the environment is stored as text, and cannot be compared.
        if not isinstance(before, str) and before != after:
            raise self._refusal(f"model.lora_alpha has changed: it was {before}, and is {after}")

    def _how_to_keep_the_training(self) -> str:
        folder = self.path.parent.parent
        has_adapters = any("lora" in name for name in self.state["run"]["trained"])
        # Format version 1 exported only a run's last step, and does not record it.
        exported_step = self.record.get("exported_step", self.record.get("total_steps"))
        went_on = exported_step is None or self.record.get("total_steps") != self.step
        if (
            self.qat.scheme
        ):  # Its adapter lacks the rounding, and a compressed-tensors folder cannot be trained.
            return (
                f" To keep this one's training, run `tt-ext export {shlex.quote(str(folder))} --to OLD "
                "qat.scheme=null`, and give the new run student=OLD."
            )
        for export in (folder / "adapter", folder / "final"):
            if holds_something(export) and not went_on:
                return f" With student={shlex.quote(str(export))} the new run keeps this one's training."
        return (
            f" To keep this one's training, run `tt-ext export {shlex.quote(str(folder))} --to OLD`, and give the "
            f"new run student=OLD{'/adapter' if has_adapters else ''}."
        )

    def _refusal(self, cause: str, advice: str = "") -> UserError:
        return UserError(
            f"Cannot use the checkpoint {self.path}: {cause}. "
            f"Put it back as it was (run.json has that config), or start anew in another output_dir.{advice}"
        )


def settings_to_keep(config: TrainingConfig, student: CausalLM, seed: int) -> dict[str, Any]:
    """The part of a checkpoint's `run` entry that is known before the weights load."""
    return {
        "shuffle": config.shuffle,
        "seed": seed,
        "optimizer": config.optimizer["_component_"].rpartition(".")[2],
        "backbone": student.backbone.name,
        "model": student.identity(),
    } | ({"qat": asdict(student.config.qat)} if student.config.qat.scheme else {})


def trained_shapes(student: CausalLM) -> dict[str, list[int]]:
    return {name: list(parameter.shape) for name, parameter in student.trainable().items()}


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

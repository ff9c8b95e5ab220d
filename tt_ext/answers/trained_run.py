"""The run in `output_dir`: which of its weights are scored, which student it began with, and what it held out."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.checkpoint.resume_point import ResumePoint
from tt_ext.compression.qat import build_student
from tt_ext.config.blocks import NO_QAT, AnswersConfig
from tt_ext.config.schema import QatConfig, ValData
from tt_ext.data.corpus import Corpus
from tt_ext.data.identity import DataIdentity, held_out_change
from tt_ext.data.prepare import Data
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM
from tt_ext.report.run_folder import RUN_FORMAT_VERSION
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.training.checkpoint_step import checkpoint_step
from tt_ext.training.run import Models

_OR_A_FILE = "give val_data a file that the run did not train on"


@dataclass(frozen=True, kw_only=True)
class Evaluation(Models):
    """`student` is the one from before training. It stays on the meta device: each scored model is built anew."""

    config: AnswersConfig
    tokenizer: Tokenizer
    data: Data
    stored: dict[str, Any]  # the whole config, as run.json would hold it
    known_teachers: dict[str, ModelIdentity]  # the run's own, which save reading their files again

    @property
    def device_name(self) -> str:
        return self.gpu.name if self.gpu else "CPU"


@dataclass(frozen=True)
class TrainedRun:
    folder: Path
    record: dict[str, Any]  # its run.json, or empty if that is lost
    newest: ResumePoint | None  # its newest intact checkpoint
    weights: ResumePoint | Path  # the checkpoint or the export to score

    @classmethod
    def read(cls, folder: Path, world: World, step: str | int | None = None) -> "TrainedRun":
        """`step` is `evaluate.checkpoint`."""
        file, checkpoints = folder / "run.json", Checkpoints(folder, world)
        record = world.on_main(
            lambda: files.read_versioned(file, RUN_FORMAT_VERSION) if file.is_file() else {}
        )

        def point_at(step: int) -> ResumePoint:
            return ResumePoint(checkpoints.path(step), checkpoints.state(step), record)

        last, damaged = checkpoints.newest_intact()
        for number, cause in damaged.items():
            logger.warning(
                f"the checkpoint {checkpoints.path(number)} is damaged ({cause}), so it is skipped."
            )
        newest, exported = None if last is None else point_at(last), record.get("exported_step")
        if step is not None:
            number = world.on_main(lambda: checkpoint_step(step, checkpoints, record, "evaluate.checkpoint"))
            if damage := checkpoints.damage(number):
                raise UserError(
                    f"The checkpoint {checkpoints.path(number)} is damaged ({damage}). Choose another."
                )
            return cls(folder, record, newest, point_at(number))
        # A run that has ended may have exported its best step. One that has not has left its export behind.
        has_ended = record and max([last or 0, *damaged]) >= record["total_steps"]
        if newest and (exported is None or (exported < newest.step and not has_ended)):
            return cls(folder, record, newest, newest)

        settings = record.get("config", {})
        export = folder / ("adapter" if settings.get("save_adapter_weights_only") else "final")
        # Loaded in the run's dtype, an export in another dtype would be rounded a second time.
        is_exact = export.name == "final" and export.is_dir() and not settings.get("export_dtype")
        # A checkpoint gives the very weights that validation saw, whatever format the export has.
        is_exact = is_exact and not settings.get("qat", {}).get("scheme")
        if is_exact and world.on_main(lambda: _has_other_weights(export)):
            logger.warning(f"the weights in {export} are not those that the run wrote.")
            is_exact = False
        if not is_exact and exported in world.on_main(checkpoints.steps) and not checkpoints.damage(exported):
            return cls(folder, record, newest, point_at(exported))
        if not export.is_dir():
            raise no_student_error(folder)
        return cls(folder, record, newest, export)

    @property
    def data(self) -> DataIdentity | None:
        if self.newest is not None:
            return self.newest.data
        return DataIdentity.from_run(self.record) if self.record else None

    def val_data_for(self, config: AnswersConfig) -> ValData:
        """For a fraction, the run's own: `held_out` then takes the part of it that the config asks for."""
        if not isinstance(config.val_data, float):
            return config.val_data
        if self.data is None:
            raise UserError(
                f"{self.folder} has neither run.json nor a checkpoint, so which rows the run held out is not known. "
                f"Restore one, or {_OR_A_FILE}."
            )
        in_training = self.data.settings.get("val_data", config.val_data)
        if in_training is None or in_training < config.val_data:
            raise UserError(
                f"val_data is {config.val_data}, but the run held out {in_training or 'no fraction'}, so it trained "
                f"on some of those rows. Use the run's own value, or {_OR_A_FILE}."
            )
        return in_training

    def held_out(self, run: Evaluation, val_data: ValData) -> Corpus:
        now, corpus = run.data.identity, run.data.held_out
        recorded = self.data
        if recorded is not None and (cause := held_out_change(recorded, now) or _other_order(recorded, now)):
            raise UserError(
                f"The rows that the run held out cannot be found: {cause}. Put it back as it was, or {_OR_A_FILE}."
            )
        if corpus is not None and now.holdout is not None and isinstance(val_data, float):
            # A smaller fraction draws some of the same rows.
            rows = dataclasses.replace(now.holdout, fraction=val_data).held_rows()
            corpus = corpus.select(np.isin(corpus.source_rows, rows))
        if corpus is None or not len(corpus):
            raise UserError(f"No held-out row is left to score on, so {_OR_A_FILE}.")
        return corpus

    @property
    def step(self) -> int | None:
        return self.record.get("exported_step") if isinstance(self.weights, Path) else self.weights.step

    @property
    def label(self) -> str:
        if isinstance(self.weights, Path):
            return f"{self.weights}" + (f", of step {self.step:,}" if self.step else "")
        return str(self.weights.path)

    def checksum(self) -> str:
        """Of the trained weights. A checkpoint that lists its files' checksums is not read again."""
        folder = self.weights if isinstance(self.weights, Path) else self.weights.path
        paths = [*folder.glob("checksums.json")] or sorted(
            path for path in folder.iterdir() if path.is_file()
        )
        return files.checksum(*paths)

    @property
    def base_identity(self) -> ModelIdentity | None:
        """The first two releases recorded it only in their checkpoints."""
        if stored := self.record.get("student_identity"):
            return ModelIdentity.from_json(stored)
        return None if self.newest is None else self.newest.student

    def check_base(self, run: Evaluation) -> None:
        """Another base would be scored as "before", and a checkpoint's adapters would not fit it."""
        if (known := self.base_identity) is None:
            return
        now = identify(run.student.config, run.world, run.student.weights, known)
        if differences := known.differences(now, "student"):
            raise UserError(
                f"The run in {self.folder} began with another model ({'; '.join(differences)}). "
                "Put it back as it was, or name a copy of the run's own: student=PATH"
            )

    def teacher_differences(self, run: Evaluation) -> list[str]:
        known = run.known_teachers
        if not known.keys() & run.teachers.keys():
            return []
        now = run.teachers.only(known).identities(run.world, known)
        return [
            found for name, one in now.items() if one for found in known[name].differences(one, "teacher")
        ]

    @property
    def rounding(self) -> QatConfig:
        """The run's scheme, without its calibration."""
        return dataclasses.replace(
            QatConfig(**self.record.get("config", {}).get("qat", {})), calibration_tokens=0
        )

    def load_base(self, run: Evaluation) -> CausalLM:
        """Rounded if the trained student is, since that is what one would serve without training."""
        model = build_student(dataclasses.replace(run.student.config, qat=self.rounding), run.student.dtype)
        model.load(run.load_options("student"))
        return model

    def load_student(self, run: Evaluation) -> CausalLM:
        point = self.weights
        if isinstance(point, Path):
            # final/ holds the rounded weights, but an adapter is rounded once it is merged.
            return exported_student(run, point, self.rounding if point.name == "adapter" else NO_QAT)
        model = build_student(
            dataclasses.replace(run.student.config, backbone=point.backbone, qat=point.qat), run.student.dtype
        )
        train_token_ids = point.state["run"].get("train_token_ids", [])
        model.load(dataclasses.replace(run.load_options("student"), train_token_ids=train_token_ids))
        point.check_student(model, run.world)
        Checkpoints(self.folder, run.world).load(point.step, model.trainable(), optimizer=None)
        return model


def _has_other_weights(export: Path) -> bool:
    listed = files.read_manifest(export)
    return bool(listed) and any(x.endswith(".safetensors") for x in files.users_files(export, listed))


def _other_order(recorded: DataIdentity, now: DataIdentity) -> str | None:
    """For a run with no hash of its rows. `supervised_tokens` counts all rows, and `tokens` only the trained ones.

    A change of rules can look the same. A resume gives it the benefit of the doubt, but a score must not.
    """
    old, new = recorded.summary, now.summary
    if recorded.rows is not None or now.holdout is None or not old or old.get("mix") or new["prompts"]:
        return None
    if old["supervised_tokens"] == new["supervised_tokens"] and old["tokens"] != new["tokens"]:
        return "the data seems to be in another order, and the run is too old to have recorded its rows"
    return None


def no_student_error(folder: Path) -> UserError:
    return UserError(f"{folder} holds no trained student. Train first, or set output_dir to the run's.")


def exported_student(run: Evaluation, source: Path, qat: QatConfig = NO_QAT) -> CausalLM:
    block = {"_component_": "tt_ext.models.from_pretrained", "source": str(source)}
    config = dataclasses.replace(
        run.student.config, component=block, checkpointer=None, backbone=None, qat=qat
    )
    model = build_student(config, run.student.dtype, frozen=True)
    model.load(run.load_options("student"))
    return model

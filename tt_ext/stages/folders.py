"""What each stage's folder was made from, and so whether it is kept, continued, or renamed and made anew.

A folder is never deleted or overwritten. One that does not fit the config becomes `NAME_earlier`, and gets its name
back if the config fits it again.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from tt_ext.checkpoint.output_dir import holds_something
from tt_ext.compression.pruning.output import why_outdated
from tt_ext.config import blocks
from tt_ext.config.resumed import flattened
from tt_ext.config.schema import Config, as_default_teachers_key
from tt_ext.config.secrets import without_secrets
from tt_ext.errors import UserError
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.report import compression
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.stages.configs import FOLDERS, PRUNE, ConfigSource, Stage, Stages, output_dir_of
from tt_ext.training.prune import plan_pruning

RECORD_FILE = ".tt_ext_stage.json"
FORMAT_VERSION = 1
HINT = "Check the folder's permissions, and free some space."

_PACKS = "batch_size x gradient_accumulation_steps"
# These say where things lie, how a launch runs, or what is evaluated. Models and rows are compared by their content.
_NO_SETTING = re.compile(
    r"(output_dir|student|teacher|data|device|dtype|compile|fp8_matmul|cudnn_\w+|enable_activation_\w+|fsdp_\w+"
    r"|frozen_weights|custom_sharded_layers|low_cpu_ram|sized_for|guard|attention|compress|generate|evaluate"
    r"|answer_pattern|teacher_url|teacher_server|teacher_cache|resume_from_checkpoint|save_\w+|keep_last_\w+"
    r"|hang_timeout_minutes|run_val_every_n_steps|report_to|metric_logger|log_\w+|profiler|batch_size"
    r"|gradient_accumulation_steps|kd_loss\.chunk_size|optimizer\.(fused|foreach)|prune\.output"
    r"|on_policy\.(batch_size|engine|url|overlap|vllm_\w+|timeout_seconds|retry_minutes)"
    r"|val_data)(\..+)?|.+\.(source|revision|base_revision|data_files|data_dir)"
)
_PRUNING_SETTING = re.compile(r"(prune|tokenizer|dataset)\..+|seed")
_LENGTHS = {"max_steps", "epochs"}
# A user changes these to get an interrupted run past its trouble.
_MAY_CHANGE_MIDWAY = {*_LENGTHS, "optimizer.lr", "clip_grad_norm", "early_stopping_patience", _PACKS}


@dataclass(frozen=True)
class StageRecord:
    settings: dict[str, Any]  # by dotted key
    given: list[str]
    shipped: str | None
    defaults: dict[str, Any]
    rows: dict[str, str | None]  # hashes of all rows, of the held-out ones, and of what tokenises them
    models: dict[
        str, dict[str, Any]
    ]  # a `ModelIdentity` for the student that it starts from, and each teacher
    ranks: int | None
    is_finished: bool = False

    @classmethod
    def of(cls, stage: Stage, rows: dict[str, str | None], ranks: int | None) -> "StageRecord":
        config, world = stage.config, World(torch.device("cpu"))
        models = {one.role: one.model for one in blocks.teacher_configs(config).values()}
        if stage.name == PRUNE:
            models = {"teacher": models["teacher"]}
        else:
            models["student"] = blocks.model_config(config)
        return cls(
            _settings(stage),
            sorted(stage.given),
            config.origin_of_values().shipped,
            {key: x for key, x in _stored(config).items() if key in stage.defaults},
            rows,
            {role: identify(model, world).to_json() for role, model in models.items()},
            ranks,
        )

    @classmethod
    def read(cls, folder: Path) -> "StageRecord | None":
        if not (file := folder / RECORD_FILE).is_file():
            return None
        stored = files.read_versioned(file, FORMAT_VERSION)
        try:
            return cls(**{one.name: stored[one.name] for one in dataclasses.fields(cls)})
        except KeyError as error:
            raise UserError(
                f"{file} is damaged: it lacks {error}. Restore it, or move {folder} away."
            ) from None

    def write(self, folder: Path) -> None:
        with files.writing(folder / RECORD_FILE, HINT):
            folder.mkdir(parents=True, exist_ok=True)
            files.write_json(folder / RECORD_FILE, {"format_version": FORMAT_VERSION, **vars(self)})

    def changed_settings(self, now: "StageRecord") -> list[str]:
        """Those that the user has changed. A default or a shipped config that has changed since does not count."""
        given = {*self.given, *now.given}
        given |= {_PACKS} if given & {"batch_size", "gradient_accumulation_steps"} else set()
        return [
            key
            for key in self.settings | now.settings
            if self.settings.get(key) != now.settings.get(key)
            and (self.shipped != now.shipped or any(f"{key}.".startswith(f"{x}.") for x in given))
            and (key != _PACKS or now.ranks in (None, self.ranks))  # It was chosen for one number of ranks.
        ]

    def changed_inputs(self, now: "StageRecord") -> list[str]:
        """A phrase each."""
        if self.models.keys() != now.models.keys():
            return ["it had other teachers"]
        found = [
            phrase
            for role, model in self.models.items()
            for phrase in ModelIdentity.from_json(model).differences(
                ModelIdentity.from_json(now.models[role]), role
            )
        ]
        if self.rows["all"] != now.rows["all"]:
            return [*found, "the data has other rows"]
        if self.rows["tokenizers"] != now.rows["tokenizers"]:
            return [*found, "a tokenizer, a chat template or the end tokens have changed"]
        return found + ["other rows are held out"] * (self.rows["held_out"] != now.rows["held_out"])


@dataclass(frozen=True)
class Decision:
    action: Literal["keep", "continue", "start"]
    folder: Path | None = None  # that holds the work to keep or continue; it may have been renamed
    record: StageRecord | None = None  # of that folder
    changed: list[str] = field(default_factory=list)  # the settings that it continues with
    why: str = ""  # for "start": why the stage's folder does not fit

    def describe(self) -> str:
        if self.action == "keep":
            return f"It is finished already, in {self.folder}."
        if self.action == "continue":
            changes = f", with the new {', '.join(self.changed)}" if self.changed else ""
            return f"It goes on in {self.folder}{changes}."
        return (
            f"It starts anew, and its earlier work is kept: {self.why}." if self.why else "It has yet to run."
        )


def decide(stage: Stage, wanted: StageRecord) -> Decision:
    """It changes nothing on disk."""
    check_is_ours(stage)
    decisions = [
        _decide(stage, folder, record, wanted)
        for folder in _folders_of(stage)
        if (record := StageRecord.read(folder))
    ]
    own = next((each for each in decisions if each.folder == stage.folder), Decision("start"))
    # Of the renamed ones, only one that was made with these very settings comes back.
    exact = [each for each in decisions if each.action != "start" and not each.changed]
    return min(exact, key=lambda each: each.action != "keep", default=own)


def _decide(stage: Stage, folder: Path, record: StageRecord, wanted: StageRecord) -> Decision:
    changed, inputs = record.changed_settings(wanted), record.changed_inputs(wanted)
    if stage.name == PRUNE and not inputs and not changed:
        inputs = why_outdated(folder, plan_pruning(stage.config), stage.config.qat)
    if not inputs and not changed:
        is_whole = record.is_finished and (stage.model_in(folder) / "config.json").is_file()
        return Decision("keep" if is_whole else "continue", folder, record)
    if not inputs and stage.name != PRUNE and any(folder.glob("checkpoints/step_*")):
        is_longer = all(
            key in _LENGTHS and 0 < (record.settings[key] or 0) < (wanted.settings[key] or 0)
            for key in changed
        )
        if is_longer or (set(changed) <= _MAY_CHANGE_MIDWAY and not _has_had_all_steps(folder, record)):
            return Decision("continue", folder, record, changed)
    phrases = [f"{key} was {_shown(record, key)}, and is {_shown(wanted, key)}" for key in changed]
    return Decision("start", folder, why="; ".join([*inputs, *phrases]))


def prepare(stage: Stage, decision: Decision) -> None:
    """Puts the work that is kept or continued into the stage's folder, or else frees that."""
    if decision.action != "start" and decision.folder == stage.folder:
        return
    if is_in_output_dir(stage):  # Another run may be using a `prune.output`, so pruning refuses that itself.
        set_aside(stage.folder)
    if decision.action != "start" and decision.folder is not None:
        with files.writing(stage.folder, HINT):
            decision.folder.rename(stage.folder)


def set_aside(folder: Path) -> None:
    """Only a folder that a stage has written."""
    if not (folder / RECORD_FILE).is_file():
        return
    target = files.unused_name(folder.with_name(f"{folder.name}_earlier"))
    with files.writing(target, HINT):
        files.check_claim(folder)
        folder.rename(target)
    logger.info(f"{folder} is of earlier settings, so it is renamed {target.name}.")


def check_is_ours(stage: Stage) -> None:
    """Pruning checks its own folder, which `tune run tt_ext/prune` may have written."""
    folder = stage.folder
    if stage.name == PRUNE or (folder / RECORD_FILE).is_file():
        return
    if folder.is_file() or any(x != files.draft_of(folder / RECORD_FILE) for x in folder.glob("*")):
        raise UserError(
            f"{folder} is not a folder that this recipe wrote, and the stage {stage.name} needs that name. "
            "Move it, or choose another output_dir."
        )


def is_in_output_dir(stage: Stage) -> bool:
    return stage.name != PRUNE or stage.folder == Path(stage.config.output_dir).expanduser() / FOLDERS[PRUNE]


def changed_values(stage: Stage, keys: list[str]) -> dict[str, Any]:
    """As `changes` of `Stages.stage`. A resumed run would otherwise keep a value that the user has taken back."""
    values = dict(flattened(dataclasses.asdict(stage.config)))
    names = [name for key in keys for name in (key.split(" x ") if key == _PACKS else [key])]
    return {name: values.get(name) for name in names}


def config_of_last_stage(source: ConfigSource, overrides: Sequence[str] | Mapping[str, Any]) -> Config | None:
    """For a command that reads a finished run. None if `output_dir` holds no run of stages."""
    if (root := output_dir_of(source, overrides)) is None or (folder := compression.last_stage(root)) == root:
        return None
    stages, ran = Stages.load(source, overrides), tuple(compression.read(root)["stages"])
    stages = dataclasses.replace(stages, names=ran)
    student = stages.first_model
    if len(ran) > 1:
        student = {"source": str(root / FOLDERS[ran[-2]] / ("" if ran[-2] == PRUNE else "final"))}
    record = StageRecord.read(folder)
    return stages.stage(ran[-1], student, record.defaults if record else {}).config


def _folders_of(stage: Stage) -> Iterator[Path]:
    yield stage.folder
    # A name that something else has taken cannot be given back.
    if is_in_output_dir(stage) and (
        (stage.folder / RECORD_FILE).is_file() or not holds_something(stage.folder)
    ):
        yield from sorted(stage.folder.parent.glob(f"{stage.folder.name}_earlier*"))


def _has_had_all_steps(folder: Path, record: StageRecord) -> bool:
    """It may still be unfinished, if it refused to export a student that it had made worse."""
    with suppress(UserError, LookupError, TypeError):
        total = files.read_json(folder / "run.json")["total_steps"]
        return record.is_finished or (folder / "checkpoints" / f"step_{total}").is_dir()
    return record.is_finished


def _stored(config: Config) -> dict[str, Any]:
    return dict(flattened(json.loads(files.to_json(without_secrets(config)))))


def _settings(stage: Stage) -> dict[str, Any]:
    config = stage.config
    found = {
        key: x
        for key, x in _stored(config).items()
        if not _NO_SETTING.fullmatch(as_default_teachers_key(key))
    }
    if stage.name == PRUNE:
        return {key: x for key, x in found.items() if _PRUNING_SETTING.fullmatch(key)}
    return found | {_PACKS: config.batch_size * config.gradient_accumulation_steps}


def _shown(record: StageRecord, key: str) -> str:
    return files.to_json(record.settings.get(key))[:80]

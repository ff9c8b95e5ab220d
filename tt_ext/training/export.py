"""`tt-ext export`: any checkpoint of a run, as a Hugging Face model folder or a GGUF file."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.checkpoint.resume_point import ResumePoint
from tt_ext.compression.export import advise_converter, check_export, export_gguf, export_student
from tt_ext.config.blocks import teacher_configs
from tt_ext.config.loading import as_override_list, config_from_values, escaped, values_of
from tt_ext.config.resumed import flattened, with_arguments
from tt_ext.config.schema import Config, QatConfig
from tt_ext.data.chat.tokenizer import HFTokenizer
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.report.model_card import write_model_card
from tt_ext.report.run_folder import RUN_FORMAT_VERSION
from tt_ext.runtime import files
from tt_ext.runtime.hub import is_gguf
from tt_ext.runtime.logging import captured_logs, logger
from tt_ext.runtime.world import World
from tt_ext.teacher.build import build_teachers
from tt_ext.training.checkpoint_step import checkpoint_step
from tt_ext.training.preflight.tokens import checked_tokenizer
from tt_ext.training.run import Models
from tt_ext.training.setup import build_models

_SETTINGS = (
    "model",
    "checkpointer",
    "tokenizer",
    "export_dtype",
    "qat",
    "teacher_model",
    "teacher_checkpointer",
    "teacher_cache",
    "teacher_url",
    "teacher_alignment",
    "teachers",
    "kd_ratio",
)


@dataclasses.dataclass(frozen=True)
class ExportResult:
    path: Path
    step: int


def changed_settings(config: Config) -> list[str]:
    """As overrides for `export`: what the user has set of the keys that an export reads."""
    given, values = config.origin_of_values().override_keys, values_of(config)
    keys = {key for key in _SETTINGS if any(name.partition(".")[0] == key for name in given)}
    keys |= {"model", "tokenizer"} if "student" in given else set()
    keys |= {"export_dtype"} if config.export_dtype else set()
    changed = {key: x for key, x in flattened({key: values[key] for key in sorted(keys)}) if x is not None}
    if "tokenizer.chat_template" not in given:
        changed.pop(
            "tokenizer.chat_template", None
        )  # `export` checks it against the run's unless it is given.
    return as_override_list(escaped(changed))


def export(folder: Path, step: str | None, target: Path, overrides: list[str]) -> ExportResult:
    """Exports one checkpoint. This runs on the CPU, and is safe while the job is still training."""
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} holds no run.json. Name the output_dir of a run.")
    if (to_gguf := is_gguf(target)) and os.path.lexists(target):
        raise UserError(f"{target} exists already. Choose a new file for --to.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} exists already. Choose a new or empty folder for --to.")
    if target.resolve() == Path.cwd():  # It would be replaced, and leave the shell in a deleted folder.
        raise UserError("--to is the current folder. Name a new one, as in --to my_model.")
    record, world = files.read_versioned(folder / "run.json", RUN_FORMAT_VERSION), World(torch.device("cpu"))
    checkpoints = Checkpoints(folder, world)
    number = checkpoint_step(step, checkpoints, record)
    if cause := checkpoints.damage(number):
        raise UserError(
            f"The checkpoint {checkpoints.path(number)} is damaged ({cause}). Choose another --step."
        )
    point = ResumePoint(checkpoints.path(number), checkpoints.state(number), record)

    hint = "Free some space, or choose another folder."
    with tempfile.TemporaryDirectory() if to_gguf else files.atomic_folder(target.resolve(), hint) as name:
        draft = Path(name)
        config, has_chats = _config_of(record, overrides, draft), record["data"]["chats"] > 0
        _check_applies(config, point.qat, record["config"].get("export_dtype"), to_gguf)
        other_rounding = _other_rounding(config.qat, point.qat)
        alone = dataclasses.replace(
            config, teacher_model=config.teacher_model | {"source": None}, teachers={}, qat=point.qat
        )
        stored = point.state["run"]
        run = build_models(alone, world, backbone=point.backbone)
        # It is built as it was trained, and may be stored in another scheme.
        run.student.config = dataclasses.replace(run.student.config, qat=config.qat)
        run = dataclasses.replace(run, seed=stored["seed"], train_token_ids=stored.get("train_token_ids", []))
        tokenizer = _tokenizer_of(run, config, has_chats)
        if has_chats and not any(override.startswith("tokenizer.chat_template=") for override in overrides):
            _check_same_template(point, tokenizer)
        check_export(run.student, tokenizer, has_chats, to_gguf)
        run.student.load(run.load_options("student"))
        point.check_student(run.student, world)
        checkpoints.load(number, run.student.trainable(), optimizer=None)
        if to_gguf:
            export_gguf(run.student, target, tokenizer, has_chats, world, listed=False)
        else:
            exported = export_student(run.student, draft, tokenizer, has_chats, world)
            for written in exported:
                write_model_card(written, folder, number, other_rounding)
            # adapter/ stays beside the merged model's files.
            for file in list(exported[0].iterdir()):
                file.rename(draft / file.name)
            exported[0].rmdir()
    advise_converter(run.student, target)
    logger.info(f"The student of step {number} is in {target}")
    if other_rounding and point.qat.scheme:
        logger.warning(
            f"it is stored {other_rounding}, but was trained for {point.qat.scheme}. So it is not the trained "
            "model, and may be worse. Evaluate it before you serve it."
        )
    if (verdict := record.get("outcome", {}).get("verdict")) and number != record["exported_step"]:
        logger.warning(f"the run did not export this step. {verdict}")
    elif step is None and (earlier := record.get("step_of_exports")) not in (None, number):
        logger.warning(
            f"the run has not ended, so it has not compared this step with step {earlier}, which it exported before. "
            f"For that one, add --step {earlier}."
        )
    return ExportResult(target, number)


def _check_applies(config: Config, trained: QatConfig, runs_dtype: str | None, to_gguf: bool) -> None:
    """Refuses the overrides that would do nothing."""
    if config.qat.calibration_tokens not in (0, trained.calibration_tokens):
        raise UserError(
            "An export reads no data, so it cannot calibrate. Export a folder, and start a run on it with "
            "student=DIR and qat.calibration_tokens."
        )
    if to_gguf and config.export_dtype not in (None, runs_dtype):
        raise UserError(
            "export_dtype is for a folder. Choose a GGUF file's type with qat.scheme=q8_0 or q4_0."
        )


def _other_rounding(stored: QatConfig, trained: QatConfig) -> str | None:
    if (stored.scheme, stored.group_size) == (trained.scheme, trained.group_size):
        return None
    groups = f", in groups of {stored.group_size}" if stored.group_size else ""
    return f"as {stored.scheme}{groups}" if stored.scheme else "without rounding"


def _check_same_template(point: ResumePoint, tokenizer: Tokenizer) -> None:
    if point.data.has_other_tokenizer(tokenizer):
        raise UserError(
            "The student's tokenizer or chat template is not the one that the run trained with. Put it back as it "
            "was, or name the template to export: tokenizer.chat_template=FILE"
        )


def _tokenizer_of(models: Models, config: Config, has_chats: bool) -> Tokenizer:
    """A teacher may be on another machine by now, so it is looked up only if it decided the chat template."""
    with captured_logs():
        tokenizer = checked_tokenizer(config.tokenizer, models)
        lacks_template = has_chats and isinstance(tokenizer, HFTokenizer) and tokenizer.template is None
        if lacks_template and (configs := teacher_configs(config)):
            teachers = build_teachers(configs, models.compute_dtype, None, models.world)
            tokenizer = checked_tokenizer(config.tokenizer, dataclasses.replace(models, teachers=teachers))
    return tokenizer


def _config_of(record: dict[str, Any], overrides: list[str], output_dir: Path) -> Config:
    stored = with_arguments(record["config"], record.get("origin", {}).get("defaults"))
    values = {key: stored[key] for key in _SETTINGS if key in stored}
    # Format versions 1 and 2 do not record it. With none set, most GPUs compute in bf16, and the CPU in fp32.
    values["dtype"] = (
        record.get("dtype") or stored["dtype"] or ("bf16" if record["versions"]["gpu"] else "fp32")
    )
    schemes = {each.removeprefix("qat.scheme=") for each in overrides if each.startswith("qat.scheme=")}
    if schemes - {values.get("qat", {}).get("scheme")}:
        values.pop("qat", None)  # Its other keys belong to the run's scheme.
    # A relative path means nothing outside the folder in which the run was started.
    source, found_at = values["model"].get("source"), record.get("student_identity", {}).get("name", "")
    if source and Path(found_at).is_absolute() and not Path(source).expanduser().exists():
        for key in ("model", "tokenizer"):
            values[key] = values[key] | ({"source": found_at} if values[key].get("source") == source else {})
    values |= {"output_dir": str(output_dir), "dataset": {"source": "unused"}}
    config = config_from_values(values, overrides)
    if config.checkpointer is None:
        return config
    return dataclasses.replace(config, checkpointer=config.checkpointer | {"output_dir": str(output_dir)})

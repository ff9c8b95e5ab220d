"""`tt-ext check`: all that can be known of a run before a weight loads. One failure does not hide the next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from tt_ext.compression.export import check_export
from tt_ext.config.blocks import data_config
from tt_ext.config.loading import load_config
from tt_ext.config.schema import Config
from tt_ext.data.prepare import Data
from tt_ext.errors import UserError
from tt_ext.runtime.device import choose_dtypes, gpu_info, versions
from tt_ext.runtime.logging import captured_logs, logger
from tt_ext.runtime.versions import version_problems
from tt_ext.runtime.world import World, pick_device
from tt_ext.teacher.routing import Teachers
from tt_ext.teacher.teacher import Teacher
from tt_ext.training import setup
from tt_ext.training.best_metric import check_best_metric
from tt_ext.training.preflight.tokens import checked_tokenizer
from tt_ext.training.run import Models
from tt_ext.training.vllm.generator import check_vllm

_CPU = torch.device("cpu")
_LIBRARIES = ("torch", "torchtune", "torchao", "triton", "transformers")


@dataclass(frozen=True)
class CheckResult:
    name: str
    records: list[logging.LogRecord] = field(default_factory=list)  # what the check logged
    error: UserError | None = None
    skipped_for: str | None = None  # the failed check that this one builds on
    stage: str | None = None  # of `tt_ext/compress`

    @property
    def status(self) -> Literal["ok", "warning", "failed", "skipped"]:
        if self.skipped_for is not None:
            return "skipped"
        if self.error is not None:
            return "failed"
        return "warning" if any(record.levelno >= logging.WARNING for record in self.records) else "ok"

    @property
    def detail(self) -> str:
        if self.skipped_for is not None:
            return f"It needs the '{self.skipped_for}' check to pass."
        lines = [
            ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
            for record in self.records
        ]
        return "\n".join(lines if self.error is None else [*lines, str(self.error)])


class Checks:
    """Runs checks, and keeps what they log. One that needs a check that did not pass is skipped."""

    def __init__(self, report: Callable[[CheckResult], None], stage: str | None = None) -> None:
        self._report, self._stage, self._failed = report, stage, set[str]()

    @property
    def passed(self) -> bool:
        """Whether all checks of the run itself have. It may be meant for another device."""
        return self._failed <= {"versions", "device", "attention"}

    def __call__(self, name: str, check: Callable[[], Any], needs: Sequence[str] = ()) -> Any:
        """What `check` returns, or None if it raises `UserError` or is skipped."""
        value, result = (
            None,
            CheckResult(name, skipped_for=next((x for x in needs if x in self._failed), None)),
        )
        if result.skipped_for is None:
            with captured_logs() as records:
                try:
                    value, result = check(), CheckResult(name, records)
                except UserError as error:
                    result = CheckResult(name, records, error)
        if result.status in ("failed", "skipped"):
            self._failed.add(name)
        self._report(replace(result, stage=self._stage))
        return value


def check_run(
    source: str,
    overrides: Sequence[str],
    check_memory: Callable[[Config], None],
    report: Callable[[CheckResult], None],
) -> None:
    """`check_memory` is the planner's. `report` gets each result as soon as it is known."""
    check = Checks(report)
    check("versions", check_versions)
    config = check("config", lambda: _config(source, overrides))
    check_config = partial(check, needs=["config"])
    # If the config's device is not here, the other checks still run, on the CPU.
    world = World(check_config("device", lambda: check_device(config)) or _CPU)
    found = check_training(check, config, world)
    check_config("memory", lambda: check_memory(found.config))


class Checked(NamedTuple):
    """`models` and `data` are None where their checks have not passed."""

    config: Config  # with its hub models pinned
    models: Models | None
    data: Data | None


def check_training(
    check: Checks,
    config: Config,
    world: World,
    *,
    has_weights: bool = True,
    checks_disk: bool = True,
    runs_models: bool = True,
) -> Checked:
    """
    Args:
        has_weights: False for a student that an earlier stage has yet to write.
        checks_disk: False if the caller adds up the disk space of several runs.
        runs_models: False leaves out the checks that compile a kernel or load a teacher, and refuse nothing new.
    """
    check("logger", lambda: setup.check_logger(config), ["config"])
    models: Any  # None if it failed, and then no check that uses it runs
    config, models = check("models", lambda: _models(config, world, has_weights), ["config"]) or (
        config,
        None,
    )
    needs = ["config", "models"]
    tokenizer = check("vocabulary", lambda: checked_tokenizer(config.tokenizer, models), needs)
    if models and any(one.config.is_served and not one.config.cache for one in models.teachers.values()):
        check("server", lambda: models.teachers.connect(world))
    if models and config.on_policy.uses_vllm:
        check("vllm", lambda: _check_vllm(config, models, tokenizer, has_weights), ["vocabulary"])
    check("loss", lambda: _check_loss(config, models), [*needs, "vocabulary"])
    if runs_models:
        models = (
            check("attention", lambda: setup.with_attention(models, config.attention), [*needs, "device"])
            or models
        )
    if checks_disk:
        check("disk", lambda: setup.check_disk(config, models), needs)
    read = check(
        "data", lambda: setup.read_data(data_config(config), models, tokenizer), [*needs, "vocabulary"]
    )
    if read and config.qat.scheme:
        check("export", lambda: _check_export(models, tokenizer, read[1]))
    is_aligned = read and not all(one.has_student_tokenizer for one in read[0].teachers.values())
    if runs_models and is_aligned and check.passed:
        check("alignment", lambda: _report_alignment(*read))
    return Checked(config, models, read and read[1])


def _check_vllm(config: Config, models: Models, tokenizer: Any, has_weights: bool) -> None:
    if has_weights or config.on_policy.starts_vllm:
        check_vllm(config.on_policy, models, tokenizer, waits=False)
    else:
        logger.warning(
            "an earlier stage writes this student, so its server cannot start yet. The stage prints the command, and "
            "waits for on_policy.retry_minutes. on_policy.engine=vllm needs no such step."
        )


def _check_loss(config: Config, models: Models) -> None:
    setup.build_objectives(config, models)
    setup.check_top_k(config, models, has_begun=config.resume_from_checkpoint)


def check_versions() -> None:
    if problems := version_problems():
        raise UserError("\n".join(problems))
    installed = versions(_CPU)
    logger.info(", ".join(f"{name} {installed[name]}" for name in _LIBRARIES))


def _config(source: str, overrides: Sequence[str]) -> Config:
    config = load_config(source, overrides)
    check_best_metric(config)
    logger.info("Every key is known, and of the right type.")
    return config


def check_device(config: Config) -> torch.device:
    device = pick_device(config.device)
    gpu = gpu_info(device)
    logger.info(f"{gpu.name if gpu else 'CPU'}, computing in {choose_dtypes(config.dtype, gpu)[1]}.")
    return device


def _models(config: Config, world: World, has_weights: bool) -> tuple[Config, Models]:
    config, _ = setup.pin_revisions(config, world)
    models = setup.build_models(config, world, for_training=True)
    for model in (models.models if has_weights else models.teachers.models).values():
        model.check_files()
    return config, models


def _check_export(models: Models, tokenizer: Any, data: Data) -> None:
    check_export(models.student, tokenizer, data.summary["chats"] > 0)
    logger.info(f"The student can be exported in {models.student.config.qat.scheme}.")


def _report_alignment(models: Models, data: Data) -> None:
    def report(teacher: Teacher) -> None:
        name = teacher.config.name
        load = partial(Teachers({name: teacher}).load, models.load_options)
        teacher.report_alignment(data.train.corpus.of_teacher(name), load, models.world, models.mode)

    models.teachers.each(report)

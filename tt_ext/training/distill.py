"""The training recipe from start to end: build the run, train, export, and write the report."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchtune.training import set_seed

from tt_ext.checkpoint import output_dir
from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.checkpoint.resume_point import find_resume_point
from tt_ext.compression.export import GGUF_FILE, export_run
from tt_ext.config import components
from tt_ext.config.resumed import origin_record
from tt_ext.config.schema import Component, Config
from tt_ext.errors import UserError
from tt_ext.generation.interface import StudentGenerator
from tt_ext.generation.local import local_generator
from tt_ext.guard.hooks import StepHook
from tt_ext.report import own_files
from tt_ext.report.metrics import MetricsFile
from tt_ext.report.model_card import write_model_card
from tt_ext.report.page import write_report
from tt_ext.report.run_record import RunRecord
from tt_ext.runtime import files
from tt_ext.runtime.files import FolderLost, check_claim
from tt_ext.runtime.logging import logger
from tt_ext.runtime.versions import version_problems
from tt_ext.runtime.world import World, join_world
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.training.best_metric import AnswerMetric, check_best_metric, criterion_of
from tt_ext.training.fp8 import start_fp8
from tt_ext.training.preflight.disk import check_is_free
from tt_ext.training.preflight.memory import advising_on_overflow
from tt_ext.training.run import Run
from tt_ext.training.setup import build_run
from tt_ext.training.trainer import Trainer
from tt_ext.training.vllm.generator import check_vllm, vllm_generator


@dataclasses.dataclass(frozen=True)
class DistillResult:
    """What a finished run has written. Every rank gets the same."""

    output_dir: Path
    model_dir: Path | None  # None with `save_adapter_weights_only`
    adapter_dir: Path | None  # None without LoRA
    checkpoint_dir: Path  # of the exported step: the best by `metric_for_best_model`, or usually the last
    metrics: dict[str, Any]  # of that step and its validation, named as in metrics.jsonl
    stopped_early: bool = False  # by `early_stopping_patience` or a callback
    gguf_file: Path | None = None  # with a `qat.scheme` of q4_0 or q8_0


def run_distillation(
    settings: Config, answer_metric: AnswerMetric | None = None, callbacks: Sequence[Any] = ()
) -> DistillResult:
    """`answer_metric` gives `metric_for_best_model`, unless that is a loss. `tt_ext.api.distill` builds it."""
    check_best_metric(settings)
    folder = Path(settings.output_dir).expanduser()
    with (
        join_world(settings.device, settings.hang_timeout_minutes) as world,
        output_dir.claimed(folder, world),
        advising_on_overflow(settings, world),
    ):
        return _distill(settings, folder, world, answer_metric, callbacks)


def _distill(
    config: Config, folder: Path, world: World, answer_metric: AnswerMetric | None, callbacks: Sequence[Any]
) -> DistillResult:
    for problem in version_problems():
        logger.warning(problem)
    # Preflight checks this too, but only after it has downloaded the models' configs and tokenizers.
    world.on_main(lambda: check_is_free(folder, config.resume_from_checkpoint))
    if kept := config.origin_of_values().kept:
        logger.info(f"The run keeps these settings, unless you set them: {' '.join(kept)}")
    checkpoints = Checkpoints(folder, world)
    resume_point = find_resume_point(checkpoints) if config.resume_from_checkpoint else None
    record = RunRecord(folder, world, resume_point is not None, origin_record(config))
    if resume_point is not None:
        resume_point = dataclasses.replace(resume_point, record=record.earlier)
    if config.cudnn_deterministic_mode is not None:
        set_seed(0, config.cudnn_deterministic_mode)  # Only sets the mode: each step sets its own seed.

    run = start_fp8(build_run(config, world, resume_point, folder, partial(check_vllm, config.on_policy)))
    criterion = criterion_of(config, answer_metric)
    with _generator(run, folder) as generator:
        trainer = Trainer(
            run, checkpoints, resume_point, record, generator, criterion, answer_metric, callbacks
        )
        return _train(trainer, config.profiler, folder)


def _generator(run: Run, folder: Path) -> AbstractContextManager[StudentGenerator]:
    settings = run.config.on_policy
    local = local_generator(run.student, run.world, run.mode, settings.batch_size)
    return vllm_generator(run, local, folder) if settings.uses_vllm else nullcontext(local)


def _train(trainer: Trainer, profiler: Component, folder: Path) -> DistillResult:
    world, record, checkpoints = trainer.world, trainer.record, trainer.state.checkpoints
    if trainer.state.step < trainer.total_steps:
        world.on_main(partial(_rename_evaluation, folder, record.step_of_exports or trainer.state.step))
        if record.step_of_exports in checkpoints.steps():
            logger.info(
                f"The export stays that of step {record.step_of_exports:,} until this run ends. Its checkpoint is kept."
            )
    elif trainer.why_stopped_early:
        logger.info("To train on, raise early_stopping_patience, or set it to null.")
    else:
        logger.info(
            f"The run has had its {trainer.total_steps:,} steps. To train on, raise max_steps or epochs."
        )
    with _reporting(folder, world):
        with _profiler_hooks(profiler, world) as hooks:
            trainer.train(hooks)
        if trainer.state.step == 0 and trainer.why_stopped_early:
            raise UserError("No model is saved: a callback stopped the run before its first step.")
        if trainer.guard.stats.updates == 0:
            raise UserError(
                f"No model is saved: no step's update was kept. See {folder / 'incidents'} for the causes."
            )
        step, exported = _export(trainer, folder)
    logger.info(f"The student is in {' and '.join(map(str, exported))}")
    by_name = {model_folder.name: model_folder for model_folder in exported}
    metrics = world.on_main(lambda: _final_metrics(folder, step))
    return DistillResult(
        folder,
        by_name.get("final"),
        by_name.get("adapter"),
        checkpoints.path(step),
        metrics,
        stopped_early=trainer.why_stopped_early is not None,
        gguf_file=by_name.get(GGUF_FILE),
    )


def _export(trainer: Trainer, folder: Path) -> tuple[int, list[Path]]:
    """The step that is exported, and the folders that hold it."""
    run, world, record = trainer.run, trainer.world, trainer.record
    standing = world.on_main(lambda: output_dir.exports_in(folder))
    step, kept = record.exported_step, world.on_main(trainer.state.checkpoints.steps)
    if standing and step is not None and step not in kept:
        logger.info(f"The checkpoint of step {step:,} is gone, so its export stays as it is.")
        return step, standing
    try:
        choice = trainer.best.choose(trainer.metrics.validations)
    except TeacherUnavailable as error:
        raise TeacherUnavailable(f"{error}\nTraining has finished. {trainer.state.resume_hint()}") from error
    step, earlier_step, exported = choice.step, record.step_of_exports, []
    if step is not None:
        if step != earlier_step:
            world.on_main(partial(_make_room, trainer.state.checkpoints, earlier_step))
        with world.watchdog.paused():
            exported = export_run(run.student, folder, run.tokenizer, run.data.summary["chats"] > 0, world)
    if step is None or step != record.exported_step:
        world.on_main(partial(output_dir.rename_stale_exports, folder, exported, earlier_step))
        world.on_main(partial(_rename_evaluation, folder, earlier_step))
    command = f"tt-ext export {shlex.quote(str(folder))} --step last --to DIR"
    if step is None:
        refusal = f"No model is saved: {choice.reason}."
        record.note_export(None, refusal)
        raise UserError(
            f"{refusal}\nTry a lower optimizer.lr in another output_dir, and check that the teacher and the "
            f"validation data suit the task. To have these weights anyway: {command}"
        )
    verdict = choice.reason and f"Step {step:,} is exported, since {choice.reason}."
    record.note_export(step, verdict)
    if verdict:
        (logger.info if choice.is_asked_for else logger.warning)(f"{verdict} For the last step: {command}")
    for model_folder in (path for path in exported if path.name != GGUF_FILE):
        world.on_main(partial(write_model_card, model_folder, folder, step))
    return step, exported


def _make_room(checkpoints: Checkpoints, earlier_step: int | None) -> None:
    """Before another step replaces the exports. With their checkpoint gone, they are the only copy of that step."""
    folder = checkpoints.folder.parent
    if earlier_step not in checkpoints.steps():
        output_dir.rename_stale_exports(folder, (), earlier_step)
    output_dir.rename_unlisted_cards(folder, earlier_step)


def _rename_evaluation(folder: Path, step: int | None) -> None:
    """An evaluation of earlier weights must not pass for one of the new ones."""
    if own_files.is_ours(file := folder / "evaluation.json"):
        output_dir.rename_as_of(file, step)
        if "answers.csv" in files.read_manifest(folder) and (table := folder / "answers.csv").is_file():
            output_dir.rename_as_of(table, step)


def _final_metrics(folder: Path, step: int) -> dict[str, Any]:
    lines = [line for line in MetricsFile(folder).read() if line["step"] == step]
    return {name: value for line in lines for name, value in line.items()}


@contextmanager
def _reporting(folder: Path, world: World) -> Iterator[None]:
    """Writes the report however the run ends. A failure to do so must not hide why the run stopped."""
    try:
        yield
    finally:
        try:
            if world.is_main:
                check_claim(folder)
                with world.watchdog.paused():
                    logger.info(f"The report is in {write_report([folder])}")
        except FolderLost:
            pass  # The run has stopped with that error.
        except (UserError, ImportError) as error:
            logger.warning(f"no report.html: {error}")


class _ProfilerHook(StepHook):
    def __init__(self, profiler: Any) -> None:
        self.profiler = profiler

    def after_batch(self) -> None:
        self.profiler.step()


@contextmanager
def _profiler_hooks(block: Component, world: World) -> Iterator[list[StepHook]]:
    if not (block.get("enabled") and world.is_main):
        yield []
        return
    absent_devices = {name: False for name in ("cuda", "xpu") if not getattr(torch, name).is_available()}
    profiler, _ = components.instantiate("profiler", block, **absent_devices)
    with profiler:
        yield [_ProfilerHook(profiler)]

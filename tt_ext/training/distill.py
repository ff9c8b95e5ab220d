"""Assembles a run from its config, cheapest checks first, then trains and exports."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchtune.training import set_seed

from tt_ext.checkpoint import output_dir
from tt_ext.checkpoint.resume import Checkpoints
from tt_ext.checkpoint.state import RunState, find_resume_state
from tt_ext.config import components
from tt_ext.config.loading import load_config
from tt_ext.config.revisions import with_pinned_revisions
from tt_ext.config.schema import Config
from tt_ext.config.secrets import without_secrets
from tt_ext.data.loader import DataLoader, DistributedBatchSampler
from tt_ext.data.prepare import Data, prepare_data
from tt_ext.distributed.world import World, join_world
from tt_ext.errors import UserError
from tt_ext.generation.rollouts import Rollouts
from tt_ext.guard.incidents import Incidents
from tt_ext.guard.injection import Injector
from tt_ext.guard.policy import Guard
from tt_ext.models.torchtune.export import export
from tt_ext.report.metrics_logger import MetricsLogger
from tt_ext.report.page import write_report
from tt_ext.report.run_record import RunRecord, changes_objective
from tt_ext.teacher.cache.cached_teacher import CachedTeacher
from tt_ext.teacher.cache.storage import stored_labels_version
from tt_ext.training.diagnostics import IncidentRecorder
from tt_ext.training.optimizer import Optimizing
from tt_ext.training.preflight.disk import check_disk
from tt_ext.training.preflight.memory import advising_on_overflow, report_memory
from tt_ext.training.setup import Pair
from tt_ext.training.step import Engine
from tt_ext.training.trainer import Trainer
from tt_ext.utils.device import gpu_info, versions
from tt_ext.utils.logging import logger
from tt_ext.utils.versions import version_problems


def distill(config: str, overrides: Sequence[str] = ()) -> None:
    """What `tune run tt_ext/kd_distributed` does. A user's mistake raises `tt_ext.errors.UserError`.

    Args:
        config: a YAML file, or the name of a shipped config.
        overrides: `key=value` strings, as on the command line.
    """
    settings = load_config(config, overrides)
    folder = Path(settings.output_dir).expanduser()
    with (
        join_world(settings.device, settings.hang_timeout_minutes) as world,
        output_dir.claimed(folder, world),
    ):
        world.on_main(lambda: output_dir.check_is_free(folder, settings.resume_from_checkpoint))
        with advising_on_overflow(settings, world):
            _run(settings, folder, world)


def _run(config: Config, folder: Path, world: World) -> None:
    for problem in version_problems():
        logger.warning(problem)
    checkpoints = Checkpoints(folder, world)
    resumed = find_resume_state(checkpoints) if config.resume_from_checkpoint else {}
    record = RunRecord(folder, world, is_resuming=bool(resumed))
    recorded_revisions = resumed["run"].get("revisions") if resumed else None
    config, revisions = world.on_main(partial(with_pinned_revisions, config, recorded_revisions))
    pair = Pair(config, gpu_info(world.device))
    tokenizer = pair.checked_tokenizer()
    objectives = pair.objectives(world.device)
    world.on_main(lambda: check_disk(pair))
    report_memory(config, world)
    labels_version = resumed["run"].get("labels_version", 1) if resumed else None
    data = prepare_data(
        config, tokenizer, folder / ".tokens", world, labels_version, stored_labels_version(config)
    )
    pair.check_data(tokenizer, data.corpora)
    state = RunState(config, checkpoints, resumed, data, pair.student, revisions)
    if resumed.get("format_version") == 1 and record.earlier:
        state.check_lora_scale(record.earlier["config"]["model"], config.model)
    recorded_ids = resumed["run"].get("train_token_ids", []) if resumed else None
    pair.choose_train_tokens(tokenizer, [data.train.corpus], world, recorded_ids)
    batch_sampler, order = (
        DistributedBatchSampler(config.batch_size, world.rank, world.size),
        state.seed if config.shuffle else None,
    )
    loader = DataLoader(
        data.train, batch_sampler, config.gradient_accumulation_steps, order, config.max_steps_per_epoch
    )
    total_steps = _total_steps(config, state, loader)
    if config.cudnn_deterministic_mode is not None:
        set_seed(0, config.cudnn_deterministic_mode)  # For the mode alone: each step seeds itself.

    pair.choose_attention(world)
    pair.load(world, state.seed)
    optimizing, guard = Optimizing(config, pair.student, total_steps), Guard(config.guard, pair.mode)
    state.attach(optimizing, guard)
    description = _describe_run(pair, data, world, state.seed, total_steps) | {"revisions": revisions}
    if changes_objective(record.start(description, state.step)):
        guard.forget_losses()
    if state.step < total_steps:
        # It scored weights that are about to change.
        world.on_main(lambda: (folder / "evaluation.json").unlink(missing_ok=True))
    _announce(pair, world, total_steps)

    with _reporting(folder, world):
        with (
            _profiler(config, world) as after_batch,
            MetricsLogger(config, folder, world, state.step, total_steps) as metrics_logger,
        ):
            metrics_logger.validations = record.comparable(metrics_logger.validations)
            injector = Injector(config.guard.inject, pair.student, pair.teacher.model)
            engine = Engine(pair, objectives, world, state.seed, injector, after_batch)
            rollouts = Rollouts(pair, tokenizer, data.train.capacity, world, state.seed)
            incidents = Incidents(folder, world, config.guard.max_incident_gb, tokenizer.decode)
            recorder = IncidentRecorder(incidents)
            try:
                Trainer(
                    engine,
                    data,
                    loader,
                    rollouts,
                    guard,
                    optimizing,
                    state,
                    recorder,
                    metrics_logger,
                    total_steps,
                ).train()
            finally:
                metrics_logger.bar.close()
                record.conclude(state.step, guard.stats, metrics_logger.validations, checkpoints)
        if guard.stats.updates == 0:
            raise UserError(
                f"No model is saved: no step's update was kept. See {folder / 'incidents'} for the causes."
            )
        with world.watchdog.paused():
            exported = export(pair.student, tokenizer, data.summary["chats"] > 0, folder, world)
        record.note_export(state.step)
    logger.info(f"The student is in {' and '.join(map(str, exported))}")


def _total_steps(config: Config, state: RunState, loader: DataLoader) -> int:
    if config.epochs is None and config.max_steps is not None:
        return config.max_steps
    by_epochs = state.step + loader.steps_left(state.cursor, config.epochs or 1)
    return min(by_epochs, config.max_steps or by_epochs)


def _describe_run(pair: Pair, data: Data, world: World, seed: int, total_steps: int) -> dict[str, Any]:
    teacher = pair.teacher
    return {
        "student": pair.student.weights.label,
        "teacher": teacher.profile.label,
        "teacher_weights": teacher.record["teacher"]["weights"]
        if isinstance(teacher, CachedTeacher)
        else pair.models["teacher"].weights.fingerprint,
        "seed": seed,
        "ranks": world.size,
        "total_steps": total_steps,
        "data": data.summary,
        "config": without_secrets(pair.config),
        "versions": versions(world.device),
    }


@contextmanager
def _reporting(folder: Path, world: World) -> Iterator[None]:
    """However the run ends. Trouble with the page must not cost the model, or hide why the run stopped."""
    try:
        yield
    finally:
        try:
            if world.is_main:
                with world.watchdog.paused():
                    logger.info(f"The report is in {write_report([folder])}")
        except (UserError, ImportError) as error:
            logger.warning(f"no report.html: {error}")


def _announce(pair: Pair, world: World, total_steps: int) -> None:
    student, teacher = pair.student, pair.teacher.profile
    trained = sum(parameter.numel() for parameter in student.trained().values())
    logger.info(
        f"Distilling {teacher.label} into {student.weights.label}: {trained:,} trained parameters, "
        f"{total_steps:,} steps, on {world.size} x {world.device.type}."
    )


@contextmanager
def _profiler(config: Config, world: World) -> Iterator[Any]:
    """Yields what to call after each micro-batch."""
    if not (config.profiler.get("enabled") and world.is_main):
        yield lambda: None
        return
    absent = {name: False for name in ("cuda", "xpu") if not getattr(torch, name).is_available()}
    profiler, _ = components.instantiate("profiler", config.profiler, **absent)
    with profiler:
        yield profiler.step

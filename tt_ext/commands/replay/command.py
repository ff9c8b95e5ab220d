"""Rebuilds an incident's step, and reports what the trials show."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from tt_ext.commands.replay import bug_report
from tt_ext.commands.replay.recorded_config import recorded_config
from tt_ext.commands.replay.trials import investigate
from tt_ext.data.loader import Microbatches
from tt_ext.distributed.world import World, pick_device
from tt_ext.errors import UserError
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.guard.incidents import Incident
from tt_ext.guard.injection import Injector
from tt_ext.guard.policy import Guard
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.training.setup import Pair
from tt_ext.training.step import Engine, TrainingStep, count_tokens
from tt_ext.utils import files
from tt_ext.utils.device import gpu_info, versions
from tt_ext.utils.execution_mode import ExecutionMode
from tt_ext.utils.logging import logger


def replay(folder: Path, overrides: Sequence[str] = (), trust_components: bool = False) -> Diagnosis:
    incident = Incident.open(folder)
    record = incident.record
    with tempfile.TemporaryDirectory() as scratch:
        with incident.reading():
            config = recorded_config(record, overrides, trust_components, Path(scratch))
            mode, microbatches_by_rank = ExecutionMode(**record["route"]), incident.microbatches_by_rank()
            guard = Guard(config.guard, mode)
            guard.window.load_state_dict(record["history"])
        world = World(pick_device(config.device))
        pair = Pair(config, gpu_info(world.device))
        pair.fit = dataclasses.replace(pair.fit, cut=record["vocabulary_cut"])
        pair.student.train_token_ids = record.get("train_token_ids", [])
        _load(pair, incident, microbatches_by_rank, world)
        injector = Injector(config.guard.inject, pair.student, pair.teacher.model)
        injector.after_replay_starts(record["injected_into"])
        engine = Engine(pair, pair.objectives(world.device), world, record["random_state"]["seed"], injector)
        tokens = sum(map(count_tokens, microbatches_by_rank.values()))
        step = TrainingStep(engine, record["step"], microbatches_by_rank, tokens, record["labelled"])
        diagnosis = investigate(step, guard, mode, record["fault"], is_half=pair.dtype != torch.float32)

    logger.info(f"\n{bug_report.trials_table(diagnosis)}\n")
    logger.info(f"First bad module: {bug_report.describe_module(diagnosis)}")
    logger.info(f"Verdict: {diagnosis.verdict}")
    here = versions(world.device)
    if diagnosis.one_off and here["gpu"] != record["versions"]["gpu"]:
        logger.warning(
            f"it happened on {record['versions']['gpu'] or 'a CPU'}. Replay it there to rule out its kernels."
        )
    logger.info(f"Bug report: {_write(folder, bug_report.markdown(record, diagnosis, here))}")
    return diagnosis


def _load(
    pair: Pair, incident: Incident, microbatches_by_rank: dict[int, Microbatches], world: World
) -> None:
    record, student = incident.record, pair.student
    limit = min(student.vocabulary, pair.teacher.profile.vocabulary)
    docs = [doc for microbatches in microbatches_by_rank.values() for batch in microbatches for doc in batch]
    if student.weights.fingerprint != record["student_fingerprint"] or any(
        doc.tokens.min(initial=0) < 0 or doc.tokens.max(initial=0) >= limit for doc in docs
    ):
        raise UserError(
            f"{student.weights.label} is not the student that this incident came from. Name that one: student=DIR"
        )
    pair.choose_attention(world)
    pair.load(world, record["random_state"]["seed"])
    if record["has_weights"]:
        _restore_weights(student, incident)
    else:
        logger.warning(
            "the incident holds no weights, as guard.max_incident_gb was used up. Replaying with the first ones."
        )


@torch.no_grad()
def _restore_weights(student: Model, incident: Incident) -> None:
    waiting = student.trained()
    for name, tensor in incident.weights():
        if name not in waiting or waiting[name].shape != tensor.shape:
            raise UserError(
                f"The incident's tensor {name!r} does not fit this student. Leave `model` as it was."
            )
        waiting.pop(name).copy_(tensor)
    if waiting:
        raise UserError(
            f"{incident.folder} lacks the tensor {next(iter(waiting))}. Copy the whole folder again."
        )


def _write(folder: Path, text: str) -> Path:
    target = folder / "bug_report.md"
    try:
        files.write_text(target, text)
    except OSError:  # Someone else's folder may be read-only.
        target = Path(tempfile.mkdtemp(prefix="tt_ext_")) / target.name
        files.write_text(target, text)
    return target

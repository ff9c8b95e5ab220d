"""Rebuilds an incident's step, and reports what the trials show."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from tt_ext.data.stream import Share
from tt_ext.errors import UserError
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.guard.incidents import Incident
from tt_ext.guard.injection import Injector
from tt_ext.guard.policy import Guard
from tt_ext.models.model import Model
from tt_ext.replay import bug_report
from tt_ext.replay.recorded_config import recorded_config
from tt_ext.replay.trials import investigate
from tt_ext.runtime import files
from tt_ext.runtime.console import say, warn
from tt_ext.runtime.machine import card_of, versions
from tt_ext.runtime.route import Route
from tt_ext.runtime.world import World, pick_device
from tt_ext.training.pair import Pair
from tt_ext.training.step import Engine, TrainingStep, count_tokens


def replay(folder: Path, overrides: Sequence[str] = (), trust_components: bool = False) -> Diagnosis:
    incident = Incident.open(folder)
    record = incident.record
    with tempfile.TemporaryDirectory() as scratch:
        with incident.reading():
            config = recorded_config(record, overrides, trust_components, Path(scratch))
            route, shares = Route(**record["route"]), incident.shares()
            guard = Guard(config.guard, route)
            guard.window.load_state_dict(record["history"])
        world = World(pick_device(config.device))
        pair = Pair(config, card_of(world.device))
        pair.fit = dataclasses.replace(pair.fit, cut=record["vocabulary_cut"])
        pair.student.train_token_ids = record.get("train_token_ids", [])
        _load(pair, incident, shares, world)
        injector = Injector(config.guard.inject, pair.student, pair.teacher.model)
        injector.after_replay_starts(record["injected_into"])
        engine = Engine(pair, pair.objectives(world.device), world, record["random_state"]["seed"], injector)
        tokens = sum(map(count_tokens, shares.values()))
        step = TrainingStep(engine, record["step"], shares, tokens, record["labelled"])
        diagnosis = investigate(step, guard, route, record["fault"], is_half=pair.dtype != torch.float32)

    say(f"\n{bug_report.trials_table(diagnosis)}\n")
    say(f"First bad module: {bug_report.first_bad_module(diagnosis)}")
    say(f"Verdict: {diagnosis.verdict}")
    here = versions(world.device)
    if diagnosis.one_off and here["gpu"] != record["versions"]["gpu"]:
        warn(
            f"it happened on {record['versions']['gpu'] or 'a CPU'}. Replay it there to rule out its kernels."
        )
    say(f"Bug report: {_write(folder, bug_report.markdown(record, diagnosis, here))}")
    return diagnosis


def _load(pair: Pair, incident: Incident, shares: dict[int, Share], world: World) -> None:
    record, student = incident.record, pair.student
    limit = min(student.vocabulary, pair.teacher.profile.vocabulary)
    pieces = [piece for share in shares.values() for batch in share for piece in batch]
    if student.weights.fingerprint != record["student_fingerprint"] or any(
        piece.tokens.min(initial=0) < 0 or piece.tokens.max(initial=0) >= limit for piece in pieces
    ):
        raise UserError(
            f"{student.weights.label} is not the student that this incident came from. Name that one: student=DIR"
        )
    pair.choose_attention(world)
    pair.load(world, record["random_state"]["seed"])
    if record["has_weights"]:
        _restore_weights(student, incident)
    else:
        warn(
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

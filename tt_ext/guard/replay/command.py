"""Rebuilds an incident's step, and reports what the trials show."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tt_ext.config.blocks import Role
from tt_ext.data.loader import Microbatches
from tt_ext.errors import UserError
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.guard.incidents import Incident
from tt_ext.guard.policy import Guard
from tt_ext.guard.replay import bug_report
from tt_ext.guard.replay.recorded_config import recorded_config
from tt_ext.guard.replay.trials import investigate
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files
from tt_ext.runtime.device import versions
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, pick_device
from tt_ext.teacher.views import ViewTeacher
from tt_ext.training.diagnostics import DiagnosableStep
from tt_ext.training.preflight.purposes import REPLAY, Recorded
from tt_ext.training.setup import Run, build_run
from tt_ext.training.step import count_tokens


def replay(folder: Path, overrides: Sequence[str] = (), trust_components: bool = False) -> Diagnosis:
    incident = Incident.open(folder)
    record = incident.record
    with tempfile.TemporaryDirectory() as scratch:
        with incident.reading():
            config = recorded_config(record, overrides, trust_components, Path(scratch))
            mode, by_rank = incident.execution_mode(), incident.microbatches_by_rank()
            guard = Guard(config.guard, mode)
            guard.spikes.load_state_dict(record["history"])
            recorded = Recorded(
                seed=record["random_state"]["seed"],
                train_token_ids=record.get("train_token_ids", []),
                shared_vocab_size=record["vocabulary_cut"],
                injected_into=record["injected_into"],
                # On a CPU, SDPA is the only back end, and nothing was chosen.
                attention=record["attention"] if record["versions"]["gpu"] else None,
            )
        world = World(pick_device(config.device))
        run = build_run(config, world, REPLAY, recorded)
        _check_same_models(run, incident)
        _check_token_ids(run, incident, by_rank)
        _restore_weights(run.student, incident)
        if isinstance(run.teacher, ViewTeacher):
            run.teacher.find_stop_ids([doc for each in by_rank.values() for batch in each for doc in batch])
        tokens = sum(map(count_tokens, by_rank.values()))
        step = DiagnosableStep(run, record["step"], by_rank, tokens, record["labelled"])
        diagnosis = investigate(
            step, guard, mode, record["fault"], is_half=run.compute_dtype != torch.float32
        )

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


def _check_same_models(run: Run, incident: Incident) -> None:
    def check(role: Role, stored: ModelIdentity | None, now: ModelIdentity | None) -> None:
        # Settings come from the incident, so one that differs is an override that the user wants to try.
        if (
            stored
            and now
            and (found := replace(stored, quantize=None, builder=now.builder).differences(now, role))
        ):
            raise UserError(
                f"{now.name} is not the {role} that this incident came from. What differs:\n"
                + "".join(f"  {difference}\n" for difference in found)
                + f"Name that one: {role}=DIR"
            )

    with incident.reading():
        student, teacher = incident.identities()
        check("student", student, identify(run.student.config, run.world, run.student.weights))
        check("teacher", teacher, teacher and run.teacher.identity(run.world))


def _check_token_ids(run: Run, incident: Incident, by_rank: dict[int, Microbatches]) -> None:
    documents = [doc for microbatches in by_rank.values() for batch in microbatches for doc in batch]
    has_unknown_ids = any(
        view.tokens.min(initial=0) < 0 or view.tokens.max(initial=0) >= vocab_size
        for doc in documents
        for view, vocab_size in (
            (doc, run.student.spec.vocab_size),
            (doc.for_teacher, run.teacher.profile.vocab_size),
        )
    )
    if has_unknown_ids:
        raise UserError(
            f"{incident.folder} holds tokens that these models do not have. Name the ones that it came from: "
            "student=DIR teacher=DIR"
        )


@torch.no_grad()
def _restore_weights(student: CausalLM, incident: Incident) -> None:
    if not incident.record["has_weights"]:
        logger.warning(
            "the incident holds no weights, as guard.max_incident_gb was used up. Replaying with the initial ones."
        )
        return
    unrestored = student.trainable()
    for name, tensor in incident.weights():
        if name not in unrestored or unrestored[name].shape != tensor.shape:
            raise UserError(
                f"The incident's tensor {name!r} does not fit this student. Leave `model` as it was."
            )
        unrestored.pop(name).copy_(tensor)
    if unrestored:
        raise UserError(
            f"{incident.folder} lacks the tensor {next(iter(unrestored))}. Copy the whole folder again."
        )


def _write(folder: Path, text: str) -> Path:
    """Replaces an earlier replay's report, unless the user has edited it."""
    target, manifest = folder / "bug_report.md", files.read_manifest(folder)
    try:
        if not target.is_file() or manifest.get(target.name) != files.checksum(target):
            target = files.unused_name(target)
        for path in (files.draft_of(target), folder / files.MANIFEST):
            if path.is_symlink():  # An incident must not choose where a replay writes.
                path.unlink()
        files.write_text(target, text)
        files.add_to_manifest(folder, [target.name], manifest)
    except OSError:  # Someone else's folder may be read-only.
        target = Path(tempfile.mkdtemp(prefix="tt_ext_")) / "bug_report.md"
        files.write_text(target, text)
    return target

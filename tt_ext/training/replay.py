"""Rebuilds an incident's step, and reports what the trials show."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from tt_ext.config.blocks import Role, teacher_role
from tt_ext.data.batch import supervised_count
from tt_ext.data.samples import Document
from tt_ext.errors import UserError
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.guard.incidents import Incident
from tt_ext.guard.policy import Guard
from tt_ext.guard.replay import describe_module, investigate, markdown, trials_table
from tt_ext.guard.replay_config import recorded_config
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files
from tt_ext.runtime.device import versions
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, pick_device
from tt_ext.teacher.end_tokens import EndTokens
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.routing import from_record
from tt_ext.training import setup
from tt_ext.training.diagnostics import DiagnosableStep
from tt_ext.training.run import Models, Run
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
            cuts, injected_into = from_record(record, "vocabulary_cut"), record["injected_into"]
            end_tokens = {
                name: EndTokens.from_json(x) for name, x in from_record(record, "end_tokens").items()
            }
            choices = {
                "seed": record["random_state"]["seed"],
                "train_token_ids": record.get("train_token_ids", []),
            }
            # On a CPU, SDPA is the only back end, and nothing was chosen.
            attention = record["attention"] if record["versions"]["gpu"] else None
        world = World(pick_device(config.device))
        # An incident's config has its revisions pinned already.
        models = replace(
            setup.build_models(config, world, for_training=True, backbone=incident.backbone()), **choices
        )
        documents = [doc for microbatches in by_rank.values() for batch in microbatches for doc in batch]
        _check_documents(models, incident, documents)
        teachers = models.teachers.only({doc.teacher_id for doc in documents})
        own, student = teachers.split(documents), ModelProfile.of(models.student)
        teachers.each(lambda one: one.restore(student, cuts.get(one.config.name), own[one.config.name]))
        for name, one in teachers.items():
            size = one.shared_vocab_size or min(student.vocab_size, one.profile.vocab_size)
            one.end_tokens = end_tokens.get(name, EndTokens())
            if not all(0 <= token < size for token in one.end_tokens.ids):
                raise UserError(f"{incident.folder} names end tokens that these models do not have.")
        run = setup.build_run_without_data(config, replace(models, teachers=teachers), attention)
        run = setup.with_injected_fault(run, injected_into)
        _check_same_models(run, incident)
        _restore_weights(run.student, incident)
        tokens = sum(map(count_tokens, by_rank.values()))
        step = DiagnosableStep(run, record["step"], by_rank, tokens, record["labelled"])

        def step_on(rank: int, doc: Document) -> DiagnosableStep:
            return DiagnosableStep(
                run, step.number, {rank: [[doc]]}, supervised_count([doc]), step.has_labels
            )

        diagnosis = investigate(
            step, by_rank, step_on, guard, mode, record["fault"], is_half=run.compute_dtype != torch.float32
        )

    logger.info(f"\n{trials_table(diagnosis)}\n")
    logger.info(f"First bad module: {describe_module(diagnosis)}")
    logger.info(f"Verdict: {diagnosis.verdict}")
    here = versions(world.device)
    if diagnosis.one_off and here["gpu"] != record["versions"]["gpu"]:
        logger.warning(
            f"it happened on {record['versions']['gpu'] or 'a CPU'}. Replay it there to rule out its kernels."
        )
    logger.info(f"Bug report: {_write(folder, markdown(record, diagnosis, here))}")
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
        student, teachers = incident.identities()
        check("student", student, identify(run.student.config, run.world, run.student.weights))
        known = run.teachers.only(teachers) if teachers.keys() & run.teachers.keys() else None
        if known is not None:
            known.each(
                lambda one: check("teacher", teachers[one.config.name], one.backend.identity(run.world))
            )


def _check_documents(run: Models, incident: Incident, documents: Sequence[Document]) -> None:
    if unknown := {doc.teacher_id for doc in documents} - run.teachers.keys():
        raise UserError(
            f"{incident.folder} holds documents for the {teacher_role(min(unknown))}, which is not set."
        )
    has_unknown_ids = any(
        view.tokens.min(initial=0) < 0 or view.tokens.max(initial=0) >= vocab_size
        for doc in documents
        for view, vocab_size in (
            (doc, run.student.spec.vocab_size),
            (doc.for_teacher, run.teachers[doc.teacher_id].profile.vocab_size),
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

"""Runs a bad step again, changing one thing at a time, to find the cause."""

import dataclasses
from collections.abc import Iterator

from tt_ext.data.batch import supervised_count
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document
from tt_ext.guard.diagnosis import Diagnosis, Trial, differences, with_component
from tt_ext.guard.health import Fault
from tt_ext.guard.policy import Guard
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.training.diagnostics import DiagnosableStep

_PLAINEST = ExecutionMode(compile=False, fast_attention=False, fused_loss=False, precision="fp32")
_CHANGES = {
    "fast_attention": "plain attention",
    "compile": "not compiled",
    "fused_loss": "reference loss",
    "precision": "in fp32",
    "fp8_matmul": "without fp8",
}


def investigate(
    step: DiagnosableStep, guard: Guard, mode: ExecutionMode, recorded: Fault, is_half: bool
) -> Diagnosis:
    trials: list[Trial] = []

    def is_healthy(name: str, mode: ExecutionMode, step: DiagnosableStep = step) -> bool:
        trials.append(guard.trial(name, step, mode))
        return trials[-1].fault is None

    is_gone = is_healthy("as it ran", mode)
    first = trials[0]
    diagnosis = Diagnosis(first.fault or recorded, first.metrics, mode, step.symptoms(), {}, trials)
    if is_gone:
        # A rising loss cannot be reproduced in one step: the run found it by comparing checkpoints.
        diagnosis.weights_diverged = recorded == "rising loss"
        diagnosis.one_off = not diagnosis.weights_diverged
        return diagnosis
    plainest = _PLAINEST if is_half else dataclasses.replace(_PLAINEST, precision=mode.precision)
    suspects = differences(mode, plainest)
    diagnosis.components = [s for s in suspects if is_healthy(_CHANGES[s], with_component(mode, s, plainest))]
    if len(suspects) > 1 and is_healthy("all of those", plainest) and not diagnosis.components:
        diagnosis.components = suspects
    alone = [
        (rank, doc.origin, is_healthy(f"only {doc.origin}", mode, _only(step, rank, doc)))
        for rank, doc in _documents(step.by_rank)
    ]
    if diagnosis.fault.startswith("non-finite"):
        diagnosis.first_bad_module = step.locate(mode)
    bad = [origin for _, origin, healthy in alone if not healthy]
    bad_ranks = {rank for rank, _, healthy in alone if not healthy}
    # If all of a rank's documents fail alone, the cause is probably not in any one document.
    has_healthy_neighbour = any(healthy and rank in bad_ranks for rank, _, healthy in alone)
    if has_healthy_neighbour or len(bad) == 1 < len(alone):
        diagnosis.documents = bad
    return diagnosis


def _documents(by_rank: dict[int, Microbatches]) -> Iterator[tuple[int, Document]]:
    for rank, microbatches in by_rank.items():
        yield from ((rank, doc) for batch in microbatches for doc in batch if doc.supervised.any())


def _only(step: DiagnosableStep, rank: int, doc: Document) -> DiagnosableStep:
    return DiagnosableStep(step.run, step.number, {rank: [[doc]]}, supervised_count([doc]), step.has_labels)

"""Runs a bad step again, changing one thing at a time, and concludes."""

import dataclasses
from collections.abc import Iterator

from tt_ext.data.batch import supervised_count
from tt_ext.data.samples import Document
from tt_ext.data.stream import Share
from tt_ext.guard.diagnosis import Diagnosis, Trial, differences, taking
from tt_ext.guard.health import Fault
from tt_ext.guard.policy import Guard
from tt_ext.runtime.route import Route
from tt_ext.training.step import TrainingStep

_PLAINEST = Route(compile=False, fast_attention=False, fused_loss=False, precision="fp32")
_CHANGES = {
    "fast_attention": "plain attention",
    "compile": "not compiled",
    "fused_loss": "reference loss",
    "precision": "in fp32",
}


def investigate(step: TrainingStep, guard: Guard, route: Route, recorded: Fault, is_half: bool) -> Diagnosis:
    trials: list[Trial] = []

    def is_healthy(name: str, route: Route, step: TrainingStep = step) -> bool:
        trials.append(guard.trial(name, step, route))
        return trials[-1].fault is None

    is_gone = is_healthy("as it ran", route)
    first = trials[0]
    diagnosis = Diagnosis(first.fault or recorded, first.measure, route, step.symptoms(), {}, trials)
    if is_gone:
        # A rising loss is no fault of one step: the run found it by comparing checkpoints.
        diagnosis.weights_diverged = recorded == "rising loss"
        diagnosis.one_off = not diagnosis.weights_diverged
        return diagnosis
    plainest = _PLAINEST if is_half else dataclasses.replace(_PLAINEST, precision=route.precision)
    suspects = differences(route, plainest)
    diagnosis.components = [s for s in suspects if is_healthy(_CHANGES[s], taking(route, s, plainest))]
    if len(suspects) > 1 and is_healthy("all of those", plainest) and not diagnosis.components:
        diagnosis.components = suspects
    alone = [
        (rank, piece.origin, is_healthy(f"only {piece.origin}", route, _only(step, rank, piece)))
        for rank, piece in _documents(step.shares)
    ]
    if diagnosis.fault.startswith("non-finite"):
        diagnosis.culprit = step.locate(route)
    bad = [origin for _, origin, healthy in alone if not healthy]
    bad_ranks = {rank for rank, _, healthy in alone if not healthy}
    # If a rank's every document is bad, what they share is likelier the cause than any of them.
    has_healthy_neighbour = any(healthy and rank in bad_ranks for rank, _, healthy in alone)
    if has_healthy_neighbour or len(bad) == 1 < len(alone):
        diagnosis.documents = bad
    return diagnosis


def _documents(shares: dict[int, Share]) -> Iterator[tuple[int, Document]]:
    for rank, share in shares.items():
        yield from ((rank, piece) for batch in share for piece in batch if piece.supervised.any())


def _only(step: TrainingStep, rank: int, piece: Document) -> TrainingStep:
    return TrainingStep(step.engine, step.number, {rank: [[piece]]}, supervised_count([piece]), step.labelled)

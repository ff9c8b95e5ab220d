"""What the guard needs of a bad step: its symptoms, its first bad module, and its incident on disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tt_ext.attention.tiles import dtype_name
from tt_ext.config.resumed import component_defaults, with_arguments
from tt_ext.data.loader import Cursor, Microbatches
from tt_ext.guard import incidents
from tt_ext.guard.diagnosis import HUGE_WEIGHT, Symptoms
from tt_ext.guard.hooks import StepHook
from tt_ext.guard.policy import Outcome
from tt_ext.guard.tracing import FirstBadModule, Tracer, earliest
from tt_ext.runtime import sharding
from tt_ext.runtime.device import is_finite, largest_magnitude, versions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.training.run import Run
from tt_ext.training.step import TrainingStep, seed_of

_NAMES_SHOWN = 8
_CONSEQUENCES = {
    "update": "A rerun was healthy, so the step is kept.",
    "skip": "The step is skipped.",
    "rollback": "The step is skipped.",
    "stop": "The run stops.",
}


class DiagnosableStep(TrainingStep):
    """Implements the guard's `Step` protocol. These methods sync with the host, so only bad steps call them."""

    def __init__(
        self,
        run: Run,
        number: int,
        by_rank: dict[int, Microbatches],
        tokens: int,
        has_labels: bool,
        *,
        cursor: Cursor | None = None,
        extra_hooks: Sequence[StepHook] = (),
    ) -> None:
        """`cursor` is the data loader's position before the step. A replay has none."""
        super().__init__(run, number, by_rank, tokens, has_labels)
        self.cursor = cursor or Cursor()
        self.hooks += extra_hooks

    def symptoms(self) -> Symptoms:
        trainable = self.run.student.trainable()
        gradients = {name: sharding.local(p.grad) for name, p in trainable.items() if p.grad is not None}
        bad = [name for name, gradient in gradients.items() if not is_finite(gradient)]
        sizes = [
            (largest_magnitude(gradient), name) for name, gradient in gradients.items() if name not in bad
        ]
        huge = [
            name for name, p in trainable.items() if not largest_magnitude(sharding.local(p)) < HUGE_WEIGHT
        ]
        is_loss_bad = not is_finite(torch.stack(list(self.local_terms.values())))
        by_rank = self.run.world.gather((is_loss_bad, bad, max(sizes, default=(0, None)), huge))
        bad_losses, bad_gradients, largest, huge_weights = zip(*by_rank, strict=True)
        return Symptoms(
            ranks_with_bad_loss=[rank for rank, is_bad in enumerate(bad_losses) if is_bad],
            bad_gradients=_first_few(bad_gradients),
            ranks_with_bad_gradient=[rank for rank, names in enumerate(bad_gradients) if names],
            largest_gradient=max(largest, key=lambda size_and_name: size_and_name[0])[1],
            huge_weights=_first_few(huge_weights),
        )

    def locate(self, mode: ExecutionMode) -> FirstBadModule | None:
        tracer = Tracer()
        self.hooks.append(tracer)
        with tracer.watching({role: model.module for role, model in self.run.models.items()}):
            # Module hooks do not run in a compiled block.
            self.forward_backward(replace(mode, compile=False))
        self.hooks.remove(tracer)
        return earliest(self.run.world.gather(tracer.first))


def record_incident(
    writer: incidents.IncidentWriter, step: TrainingStep, outcome: Outcome, weights_version: Any
) -> Path | None:
    """Call it before the update, so that it saves the bad step's weights. Returns the folder."""
    diagnosis, run, world = outcome.diagnosis, step.run, step.run.world
    assert diagnosis is not None
    tampered = [origin for hook in run.hooks for origin in hook.affected_documents()]
    record = {"step": step.number, "action": outcome.action, **incidents.describe(diagnosis)} | {
        "labelled": step.has_labels,
        "random_state": {
            "seed": run.seed,
            "by_rank": [seed_of(run.seed, step.number, rank) for rank in range(world.size)],
        },
        "history": diagnosis.history,
        "backbone": run.student.backbone.name,
        "train_token_ids": run.train_token_ids,
        "injected_into": [origin for origins in world.gather(tampered) for origin in origins],
        "dtype": dtype_name(run.compute_dtype),
        "attention": {role: backend.name for role, backend in run.attention.items()},
        "config": with_arguments(run.config.stored, component_defaults(run.config.stored)),
        "versions": versions(world.device),
    }
    folder = writer.write(
        step.number, record, step.by_rank[world.rank], run.student.trainable(), weights_version
    )
    where = f" See {folder}" if folder else ""
    logger.warning(f"step {step.number}: {diagnosis.verdict} {_CONSEQUENCES[outcome.action]}{where}")
    return folder


def _first_few(lists: Sequence[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))[:_NAMES_SHOWN]

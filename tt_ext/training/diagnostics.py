"""Tells the user of a bad step, and writes its incident."""

from pathlib import Path
from typing import Any

from tt_ext.attention.tiles import dtype_name
from tt_ext.config.secrets import without_secrets
from tt_ext.guard import incidents
from tt_ext.guard.policy import Outcome
from tt_ext.training.step import TrainingStep, seed_of
from tt_ext.utils.device import versions
from tt_ext.utils.logging import logger

_ACTIONS = {
    "update": "A rerun was healthy, so the step is kept.",
    "skip": "The step is skipped.",
    "rollback": "The step is skipped.",
    "stop": "The run stops.",
}


class IncidentRecorder:
    def __init__(self, store: incidents.Incidents) -> None:
        self.store = store
        self.last_folder: Path | None = None

    def record(self, step: TrainingStep, outcome: Outcome, weights_version: Any) -> dict[str, Any]:
        """Before the update, while the weights are those that met the fault. Returns fields for the metrics."""
        diagnosis, engine, world = outcome.diagnosis, step.engine, step.engine.world
        assert diagnosis is not None
        pair = engine.pair
        record = {"step": step.number, "action": outcome.action, **incidents.describe(diagnosis)} | {
            "labelled": step.labelled,
            "random_state": {
                "seed": engine.seed,
                "by_rank": [seed_of(engine.seed, step.number, r) for r in range(world.size)],
            },
            "history": diagnosis.history,
            "student_fingerprint": pair.student.weights.fingerprint,
            "train_token_ids": pair.student.train_token_ids,
            "vocabulary_cut": pair.fit.cut,
            "injected_into": [origin for found in world.gather(engine.injector.poisoned) for origin in found],
            "dtype": dtype_name(pair.dtype),
            "attention": pair.attention,
            "config": without_secrets(pair.config),
            "versions": versions(world.device),
        }
        folder = self.store.write(
            step.number,
            record,
            step.microbatches_by_rank[world.rank],
            pair.student.trained(),
            weights_version,
        )
        self.last_folder = folder or self.last_folder
        logger.warning(
            f"step {step.number}: {diagnosis.verdict} {_ACTIONS[outcome.action]}"
            + (f" See {folder}" if folder else "")
        )
        return {"incident": diagnosis.cause}

"""Writes run.json: what a run is, which settings changed when it was resumed, and how it ended."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

from tt_ext.config.blocks import teacher_key, teacher_role
from tt_ext.config.schema import DEFAULT_TEACHER, Config, as_default_teachers_key
from tt_ext.config.secrets import safe_settings
from tt_ext.config.validation import config_keys
from tt_ext.data.identity import Comparison
from tt_ext.errors import UserError
from tt_ext.guard.policy import Guard
from tt_ext.models.identity import ModelIdentity
from tt_ext.report.metrics import Line
from tt_ext.report.outcome import Criterion, UpdateCounts, best_validation, validation_warning
from tt_ext.report.run_folder import RUN_FORMAT_VERSION
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.routing import from_record, stored_identities
from tt_ext.teacher.served.verification import servers_difference

# Losses from before a change of one of these cannot be compared with losses after it.
_OBJECTIVE = (
    "labels",
    "teacher_weights",
    "teacher_top_k",
    "teacher_model.",
    "teacher_checkpointer.",
    "teacher_prompt",
    "teacher_alignment",
    "kd_ratio",
    "kd_loss.",
    "loss.",
    "on_policy.start",
    "on_policy.divergence",
)
_SAMPLING = ("on_policy.fraction", "on_policy.temperature", "on_policy.max_new_tokens")
_NO_EFFECT_ON_LOSSES = ("kd_loss.chunk_size", "teacher_model.source", "teacher_model.revision")
# How the command was spelled, not what it does. The short names repeat what their blocks hold.
_NOT_SETTINGS = ("resume_from_checkpoint", "output_dir", "student", "teacher", "data")
_NOT_FOR_TRAINING = ("generate", "evaluate", "answer_pattern")

Changes = dict[str, dict[str, Any]]  # by dotted key: {"was": ..., "is": ...}


class RunRecord:
    def __init__(self, folder: Path, world: World, is_resuming: bool, origin: dict[str, Any]) -> None:
        """`origin` is the config's `origin_record`."""
        self.file, self.world, self._origin = folder / "run.json", world, origin
        self.earlier: dict[str, Any] = world.on_main(self._read) if is_resuming else {}
        self._record: dict[str, Any] = {}
        self._changes: Changes = {}

    @property
    def earlier_teachers(self) -> dict[str, ModelIdentity]:
        return teachers_in(self.earlier)

    def start(self, description: dict[str, Any], step: int, data: Comparison) -> Changes:
        """Announces and records what differs from the run that is resumed at `step`, and returns that."""
        self._changes = changes = _changes(self.earlier, description) if self.earlier else {}
        for key, change in changes.items():
            logger.info(
                f"{key} has changed since the checkpoint: it was {change['was']!r}, and is {change['is']!r}."
            )
        entries = {DEFAULT_TEACHER: description, **description.get("teachers", {})}
        for name, entry in entries.items():
            servers = from_record(self.earlier, "servers").get(name)
            if difference := self._teacher_difference(name, entry, servers, changes):
                logger.warning(f"the {teacher_role(name)} has changed since the checkpoint ({difference}).")
                changes["teacher_weights"] = {"was": self.earlier["teacher"], "is": difference}
            elif entry["servers"] and servers:
                entry["servers"] = (
                    servers  # Probes are noisy, so many small steps away from the first could each pass.
                )
            earlier = (
                self.earlier if name == DEFAULT_TEACHER else self.earlier.get("teachers", {}).get(name, {})
            )
            if (k := earlier.get("top_k", entry["top_k"])) != entry["top_k"]:
                was, now = (
                    f"its top {x} tokens" if x else "its whole distribution" for x in (k, entry["top_k"])
                )
                logger.warning(
                    f"the {teacher_role(name)} gave {was} before the checkpoint, and now gives {now}."
                )
                changes["teacher_top_k"] = {"was": k, "is": entry["top_k"]}
        if data.verdict == "changed_rules":
            logger.info(data.message)
            changes["labels"] = {"was": "an earlier version's", "is": "this version's"}
        elif not data.has_same_validation and description["data"].get("validation_documents"):
            changes["validation_rows"] = {"was": "an earlier version's", "is": "this version's"}
        elif (rows := self.earlier.get("validation")) and description["validation"] not in ([], rows):
            logger.info("The validation data has changed since the checkpoint.")
            changes["validation_rows"] = {"was": rows, "is": description["validation"]}
        if self.earlier and (metric := self.earlier.get("best_metric")) != description.get("best_metric"):
            changes["best_metric"] = {"was": metric, "is": description.get("best_metric")}
        history = self.earlier.get("changes", []) + ([{"step": step, "settings": changes}] if changes else [])
        self._record = {
            "format_version": RUN_FORMAT_VERSION,
            **description,
            "origin": self._origin,
            "changes": history,
        }
        if description["config"].get("report_to") or "tracker_id" in self.earlier:
            self._record["tracker_id"] = self.earlier.get("tracker_id") or self.world.on_main(
                lambda: uuid.uuid4().hex[:12]
            )
        # Format version 1 exported only a run's last step, and does not record it.
        exported = self.earlier.get("exported_step", self.earlier.get("total_steps"))
        self._record["exported_step"] = None if step < description["total_steps"] else exported
        self._record["step_of_exports"] = self.earlier.get("step_of_exports", exported)
        self.world.on_main(self._write)
        return changes

    @property
    def tracker_id(self) -> str:
        """The run's id for `report_to`, which a resume keeps."""
        return self._record.get("tracker_id", "")

    def end_early(self, step: int, reason: str) -> None:
        """The run counts as finished at `step`, as if that were its `max_steps`."""
        self._record |= {"total_steps": step, "stopped_early": reason}
        if self.earlier.get("total_steps") == step:  # It had ended here before.
            self._record["exported_step"] = self.earlier.get("exported_step")
        self.world.on_main(self._write)

    def _teacher_difference(
        self, name: str, now: dict[str, Any], servers: Any, changes: Changes
    ) -> str | None:
        before, stored = self.earlier_teachers.get(name), now["teacher_identity"]
        if before and stored and (found := before.differences(ModelIdentity.from_json(stored), "teacher")):
            return "; ".join(found)
        why = now["servers"] and servers_difference(servers, now["servers"])
        keys = teacher_key(name, "url"), teacher_key(name, "server.model")
        if why and not any(key.startswith(keys) for key in changes):
            raise UserError(
                f"The {teacher_role(name)}'s server runs another model or quantization than when this run began: "
                f"{why}.\nStart it as it was. To go on with this model, name it as the teacher, or serve it at "
                f"another {keys[0]}."
            )
        return why or None

    def comparable(self, validations: Sequence[Line], on_samples: bool) -> list[Line]:
        """Those since the last change that `changes_validation` counts."""
        resumes = [
            entry["step"]
            for entry in self._record["changes"]
            if changes_validation(entry["settings"], on_samples)
        ]
        since = max(resumes, default=-1)
        # The step of the change has two: one from before it, and the new baseline.
        at_change = [line for line in validations if line["step"] == since and line.get("new_baseline")]
        is_new = changes_validation(self._changes, on_samples)
        return ([] if is_new else at_change[-1:]) + [line for line in validations if line["step"] > since]

    def conclude(self, step: int, guard: Guard, validations: Sequence[Line]) -> None:
        """The closing lines, however the run ends. They go into run.json too, for the report."""
        stats = guard.stats
        counts = UpdateCounts(
            step, stats.updates, stats.skipped, stats.unsupervised, stats.recovered, stats.rollbacks
        )
        logger.info(str(counts))
        if len(validations) > 1:
            before, after = (validations[index]["val_loss"] for index in (0, -1))
            before, after = (math.nan if loss is None else loss for loss in (before, after))
            when = "after" if validations[-1]["step"] == step else f"at step {validations[-1]['step']:,}"
            logger.info(f"Validation loss: {before:.4f} before, {after:.4f} {when}.")
        warnings = [found for found in (validation_warning(validations), guard.final_warning) if found]
        if counts.lost > counts.updates:
            warnings.append(
                f"Rollbacks undid most of the training: {counts.lost:,} updates. Lower optimizer.lr."
            )
        for sentence in warnings:
            logger.warning(sentence)
        best = best_validation(
            [line for line in validations if line["step"] > 0], Criterion.of_run(self._record)
        )
        outcome = {"summary": str(counts), "updates": counts.updates, "lost_updates": counts.lost}
        self._record["outcome"] = outcome | {"best_step": best and best["step"], "warnings": warnings}
        if self.world.is_main:
            self._write()

    @property
    def exported_step(self) -> int | None:
        """None once the run has gone on from its export."""
        return self._record["exported_step"]

    @property
    def step_of_exports(self) -> int | None:
        """That of the folders on disk, even if the run has gone on since."""
        return self._record["step_of_exports"]

    def note_export(self, step: int | None, why_not_last: str | None) -> None:
        """`step` is None if no model is exported."""
        self._record["exported_step"] = self._record["step_of_exports"] = step
        if why_not_last is not None:
            outcome = self._record["outcome"]
            outcome["verdict"] = why_not_last
            outcome["best_step"] = step or outcome["best_step"]
        self.world.on_main(self._write)

    def _read(self) -> dict[str, Any]:
        try:
            record = files.read_versioned(self.file, RUN_FORMAT_VERSION)
            record["config"] = safe_settings(record["config"])  # Format version 1 may hold secrets.
            dict(_settings(record))
            for entry in record.get("changes", []):
                changes_objective(entry["settings"]), int(entry["step"])
        except (UserError, LookupError, AttributeError, TypeError):
            # The checkpoint holds all that a resume needs, so a requeued job must not stop here.
            logger.warning(f"{self.file} is missing or damaged, so changes of settings cannot be announced.")
            if self.file.is_file():
                self.file.replace(files.unused_name(self.file.with_name("damaged_run.json")))
            return {}
        return record

    def _write(self) -> None:
        try:
            files.write_json(self.file, self._record)
        except OSError as error:  # The checkpoints and the model matter more, and may still fit.
            logger.warning(f"cannot write {self.file}: {error.strerror}.")


def teachers_in(record: dict[str, Any]) -> dict[str, ModelIdentity]:
    """By name. Format version 2 has only `teacher_weights`."""
    return stored_identities(record, "teacher_weights") | stored_identities(record, "teacher_identity")


def changes_objective(changes: Changes) -> bool:
    keys = map(as_default_teachers_key, changes)
    return any(key.startswith(_OBJECTIVE) and key not in _NO_EFFECT_ON_LOSSES for key in keys)


def changes_validation(changes: Changes, on_samples: bool) -> bool:
    """`on_samples` says that validation scores the student's samples."""
    keys = ("val_data", "validation_rows", "best_metric", *(_SAMPLING if on_samples else ()))
    return changes_objective(changes) or any(key in keys or key.startswith("val_data.") for key in changes)


def changes_since(record: dict[str, Any], config: dict[str, Any]) -> Changes:
    """How `config`, as it would be stored, differs from that of the run that wrote `record`."""
    earlier = record | {"config": safe_settings(record["config"])}  # Format version 1 may hold secrets.
    return _changes(earlier, record | {"config": config})


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> Changes:
    before, after = (dict(_settings(record)) for record in (earlier, now))
    # A run that is older than a key ran with that key's default.
    before = {key: x for key, x in _flatten(_defaults()) if key in after} | before
    # Format version 1 also lacks the later arguments of components. Their defaults are no change of the user's.
    keys = before.keys() & after.keys() if earlier["format_version"] == 1 else before.keys() | after.keys()
    if earlier["format_version"] == 1:
        keys |= {key for key in after if key.startswith(("kd_loss.", "optimizer.", "lr_scheduler."))}
    return {
        key: {"was": before.get(key), "is": after.get(key)}
        for key in sorted(keys)
        if before.get(key) != after.get(key)
    }


def _defaults() -> dict[str, Any]:
    fields = {name: field.default for name, field in config_keys(Config).items() if not field.is_required()}
    return {
        name: asdict(x) if is_dataclass(x) and not isinstance(x, type) else x for name, x in fields.items()
    }


def _settings(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield "ranks", record["ranks"]
    yield from _flatten(
        {key: x for key, x in record["config"].items() if key not in _NOT_SETTINGS + _NOT_FOR_TRAINING}
    )


def _flatten(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value

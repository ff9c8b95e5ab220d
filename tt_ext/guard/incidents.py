"""incidents/step_N/: one bad step, in JSON and safetensors only. docs/nan.md has the format."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file as save_tensors
from torch import Tensor

from tt_ext.config.schema import DEFAULT_TEACHER
from tt_ext.data.loader import Microbatches
from tt_ext.data.samples import Document
from tt_ext.errors import UserError, first_line
from tt_ext.guard.diagnosis import Diagnosis
from tt_ext.models.build import backbone_of_tensors
from tt_ext.models.identity import ModelIdentity
from tt_ext.runtime import files, sharding
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.routing import stored_identities

FORMAT_VERSION = 4

_FIELDS: dict[str, Any] = {
    "step": int,
    "ranks": int,
    "verdict": str,
    "fault": str,
    "labelled": bool,
    "has_weights": bool,
    "vocabulary_cut": int | None,
    "injected_into": list,
    "documents": list,
    "random_state": dict,
    "attention": dict,
    "versions": dict,
}
_SHARD_BYTES = 2**30
_RECORD_BYTES = 2**20  # Kept free for incident.json, once weights would fill the cap.


class IncidentWriter:
    def __init__(
        self,
        output_dir: Path,
        world: World,
        cap_gb: float,
        decode: Callable[[list[int]], str],
        models: dict[str, Any],
    ) -> None:
        """`models` has their identities from the run's start, since their files may change or go while it runs."""
        self._models = models
        self.folder, self.world, self.cap, self.decode = output_dir / "incidents", world, cap_gb * 1e9, decode
        self._last_weights: tuple[Any, Path] | None = None

    def write(
        self,
        step: int,
        record: dict[str, Any],
        microbatches: Microbatches,
        trainable: dict[str, Any],
        weights_version: Any,
    ) -> Path | None:
        """Every rank calls it. If the disk fails, the incident is left out and training goes on.

        Incidents with equal `weights_version` share one copy of the weights.
        """
        target, microbatches_by_rank = self.folder / f"step_{step}", self.world.gather(microbatches)
        last = self._last_weights
        same_weights = last[1] if last and last[0] == weights_version else None
        needed = 0 if same_weights else sum(p.numel() * p.element_size() for p in trainable.values())
        free_bytes = self.world.on_main(self._free_bytes)
        if free_bytes < _RECORD_BYTES:
            logger.warning(
                f"no incident is written for step {step}: guard.max_incident_gb is used up, or the disk is."
            )
            return None
        with_weights = needed <= free_bytes - _RECORD_BYTES
        wanted = trainable if with_weights and not same_weights else {}
        tensors = ((name, sharding.whole(parameter)) for name, parameter in wanted.items())
        written = self.world.is_main and self._store(
            target, record, microbatches_by_rank, tensors, same_weights, with_weights
        )
        for _ in tensors:  # The other ranks only take part in the gathers.
            pass
        if not self.world.on_main(lambda: written):
            return None
        if with_weights:
            self._last_weights = (weights_version, target)
        return target

    def _free_bytes(self) -> float:
        files.check_claim(self.folder)
        sizes = {(s := path.stat()).st_ino: s.st_size for path in self.folder.glob("*/*")}
        # Half of the disk stays for checkpoints.
        return min(self.cap - sum(sizes.values()), shutil.disk_usage(self.folder.parent).free / 2)

    def _store(
        self,
        target: Path,
        record: dict[str, Any],
        microbatches_by_rank: list[Microbatches],
        tensors: Iterator[tuple[str, Tensor]],
        same_weights: Path | None,
        with_weights: bool,
    ) -> bool:
        placed = [
            (rank, micro, doc)
            for rank, microbatches in enumerate(microbatches_by_rank)
            for micro, batch in enumerate(microbatches)
            for doc in batch
        ]
        documents = [
            {"rank": rank, "micro_batch": micro, "origin": doc.origin, "tokens": len(doc.tokens)}
            | {"supervised": int(doc.supervised.sum()), "is_blamed": doc.origin in record["blamed"]}
            | ({} if doc.teacher_id == DEFAULT_TEACHER else {"teacher_id": doc.teacher_id})
            | {"text": self.decode(doc.tokens.tolist())}
            | ({} if doc.teacher_view is None else {"teacher_tokens": len(doc.teacher_view.tokens)})
            for rank, micro, doc in placed
        ]
        student_views = [doc for _, _, doc in placed]
        teacher_views = [doc.teacher_view for doc in student_views if doc.teacher_view is not None]
        arrays = {
            prefix + name: np.concatenate([getattr(doc, name) for doc in views])
            for prefix, views in (("", student_views), ("teacher_", teacher_views))
            for name in ("tokens", "supervised")
            if views
        }
        extra = {"ranks": len(microbatches_by_rank), "has_weights": with_weights, "documents": documents}
        extra |= self._models
        try:
            with files.atomic_folder(target, "The run goes on.") as draft:
                files.write_json(
                    draft / "incident.json", {"format_version": FORMAT_VERSION, **record, **extra}
                )
                save_file(arrays, draft / "batch.safetensors")
                _write_weights(draft, tensors)
                for file in same_weights.glob("weights-*") if same_weights else ():
                    _link(file, draft / file.name)
        except files.FolderLost:
            raise
        except UserError as error:
            logger.warning(str(error))
            return False
        return True


def _write_weights(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    for number, shard in enumerate(sharding.in_batches(tensors, _SHARD_BYTES), 1):
        save_tensors(shard, folder / f"weights-{number:05}.safetensors")


def _link(file: Path, target: Path) -> None:
    try:
        target.hardlink_to(file)
    except OSError:
        shutil.copyfile(file, target)


def mode_to_json(mode: ExecutionMode) -> dict[str, Any]:
    return {
        "compile": mode.compile,
        "fast_attention": mode.fast_attention,
        "fused_loss": mode.fused_loss,
        "precision": mode.precision,
        "fp8_matmul": mode.fp8_matmul,
    }


def describe(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "verdict": diagnosis.verdict,
        "cause": diagnosis.cause,
        "fault": diagnosis.fault,
        "measure": diagnosis.metrics.to_json(),
        "first_bad_module": diagnosis.first_bad_module and diagnosis.first_bad_module.to_json(),
        "blamed": diagnosis.documents,
        "symptoms": diagnosis.symptoms.to_json(),
        "route": mode_to_json(diagnosis.mode),
        "trials": [{"name": t.name, "fault": t.fault, **t.metrics.to_json()} for t in diagnosis.trials],
    }


@dataclass(frozen=True)
class Incident:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Incident":
        if not (folder / "incident.json").is_file():
            raise UserError(
                f"{folder} holds no incident.json. Name a folder such as OUTPUT_DIR/incidents/step_N."
            )
        incident = cls(folder, files.read_versioned(folder / "incident.json", FORMAT_VERSION))
        with incident.reading():
            for field, kind in _FIELDS.items():
                if not isinstance(incident.record[field], kind):
                    raise TypeError(field)
        return incident

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a lookup that fails in an edited or truncated record into a clear error."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{self.folder / 'incident.json'} is damaged ({error!r}). Copy the whole folder again."
            ) from error

    def microbatches_by_rank(self) -> dict[int, Microbatches]:
        file = self.folder / "batch.safetensors"
        try:
            arrays = load_file(file)
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"Cannot read {file}: {first_line(error)}. Copy the whole folder again."
            ) from error
        entries = self.record["documents"]
        for name in ("tokens", "teacher_tokens"):
            if sum(entry.get(name, 0) for entry in entries) != len(arrays.get(name, ())):
                raise UserError(f"{file} does not belong to its incident.json. Copy the whole folder again.")
        microbatches_by_rank: dict[int, dict[int, list[Document]]] = {}
        start = teacher_start = 0
        for entry in entries:
            span = slice(start, start := start + entry["tokens"])
            doc = Document(
                arrays["tokens"][span],
                arrays["supervised"][span],
                entry["origin"],
                teacher_id=entry.get("teacher_id", DEFAULT_TEACHER),
            )
            if "teacher_tokens" in entry:
                span = slice(teacher_start, teacher_start := teacher_start + entry["teacher_tokens"])
                view = Document(
                    arrays["teacher_tokens"][span], arrays["teacher_supervised"][span], doc.origin
                )
                doc = doc._replace(teacher_view=view)
            microbatches_by_rank.setdefault(entry["rank"], {}).setdefault(entry["micro_batch"], []).append(
                doc
            )
        return {rank: list(batches.values()) for rank, batches in microbatches_by_rank.items()}

    def identities(self) -> tuple[ModelIdentity, dict[str, ModelIdentity]]:
        """Of the student and the teachers. Up to format 3, only the student's fingerprint was stored."""
        if self.record["format_version"] <= 3:
            return ModelIdentity.from_json(self.record["student_fingerprint"]), {}
        return ModelIdentity.from_json(self.record["student"]), stored_identities(self.record, "teacher")

    def backbone(self) -> str | None:
        """The student's. None for an older incident without weights, which any backbone can replay."""
        if "backbone" in self.record or not self.record["has_weights"]:
            return self.record.get("backbone")
        names = [name for name, _ in self.weights()]
        return backbone_of_tensors(names) if names else None

    def execution_mode(self) -> ExecutionMode:
        stored = self.record["route"]
        return ExecutionMode(
            stored["compile"],
            stored["fast_attention"],
            stored["fused_loss"],
            stored["precision"],
            stored.get("fp8_matmul", False),  # from format version 3
        )

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for file in sorted(self.folder.glob("weights-*.safetensors")):
            try:
                yield from load_tensors(file).items()
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {file}: {first_line(error)}. Copy it again.") from error

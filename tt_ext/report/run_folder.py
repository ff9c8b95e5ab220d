"""All that an output folder says of its run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config.secrets import safe_settings
from tt_ext.errors import UserError
from tt_ext.guard.incidents import Incident
from tt_ext.report import own_files
from tt_ext.report.metrics import Line, MetricsFile
from tt_ext.runtime.files import read_versioned

RUN_FORMAT_VERSION = 3
EVALUATION_FORMAT_VERSION = 3


@dataclass(frozen=True)
class RunFolder:
    folder: Path
    steps: list[Line]
    validations: list[Line]
    description: dict[str, Any]  # run.json
    incidents: list[dict[str, Any]]
    evaluation: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "RunFolder":
        def record(name: str, version: int) -> dict[str, Any]:
            return read_versioned(folder / name, version) if (folder / name).is_file() else {}

        metrics = MetricsFile(folder)
        if not metrics.path.is_file():
            raise UserError(f"{folder} holds no metrics.jsonl. Name the output_dir of a run.")
        lines = metrics.read()
        incidents = [
            Incident.open(file.parent).record for file in folder.glob("incidents/step_*/incident.json")
        ]
        description = record("run.json", RUN_FORMAT_VERSION)
        if "config" in description:  # Format version 1 may hold secrets.
            description["config"] = safe_settings(description["config"])
        has_evaluation = own_files.is_ours(folder / "evaluation.json")
        return cls(
            folder,
            [line for line in lines if "loss" in line],
            [line for line in lines if "val_loss" in line],
            description,
            sorted(incidents, key=lambda incident: incident["step"]),
            record("evaluation.json", EVALUATION_FORMAT_VERSION) if has_evaluation else {},
        )

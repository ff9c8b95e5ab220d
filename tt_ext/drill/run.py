"""The drill itself. Under a launcher every rank runs it: python -m tt_ext.drill.run FOLDER CONFIG [key=value ...]"""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.report.metrics import MetricsFile
from tt_ext.runtime.console import say, table
from tt_ext.runtime.exits import plain_errors
from tt_ext.runtime.files import read_json
from tt_ext.runtime.world import World, join_world
from tt_ext.training import distill

_FAULT_STEP, _STEPS = 10, 13  # Spikes are judged from the ninth step.
_SETTINGS = (f"max_steps={_STEPS}", "epochs=null", "val_data=null", "seed=0", "save_every_n_steps=8")


@dataclass(frozen=True)
class Expected:
    cause: str | None
    ending: str


FAULTS = {
    "teacher_nan": Expected("teacher_forward", "skipped"),
    "student_nan": Expected("student_forward", "skipped"),
    "backward_nan": Expected("student_backward", "skipped"),
    "gradient_inf": Expected("gradient", "skipped"),
    "fast_attention": Expected("fast_attention", "equals the clean run"),
    "one_off": Expected("one_off", "equals the clean run"),
    "poisoned_document": Expected("document", "skipped"),
    "spike": Expected("spike", "skipped"),
    "divergence": Expected("weights", "rolled back"),
    "no_labels": Expected(None, "skipped"),
}


def drill(folder: Path, config: str, overrides: Sequence[str]) -> None:
    with join_world(load_config(config, overrides).device) as world:
        for fault in (None, *FAULTS):
            say(f"Running with {fault or 'no fault'}")
            injection = {"fault": fault, "step": _FAULT_STEP, "rank": world.size - 1}
            settings = [
                *overrides,
                *_SETTINGS,
                "guard.rollback_after=2",
                f"guard.inject={json.dumps(injection)}",
            ]
            _run_quietly(config, settings, folder / (fault or "clean"), world)
        world.on_first(lambda: _judge(folder))


def _run_quietly(config: str, overrides: list[str], folder: Path, world: World) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        folder.with_suffix(f".rank{world.rank}.log").open("w", encoding="utf-8") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        distill(config, [*overrides, f"output_dir={json.dumps(str(folder))}"])


def _judge(folder: Path) -> None:
    rows = []
    for fault, expected in FAULTS.items():
        file = folder / fault / "incidents" / f"step_{_FAULT_STEP}" / "incident.json"
        incident: Any = read_json(file) if file.exists() else {"cause": None, "verdict": "No incident."}
        found = Expected(incident["cause"], _ending(folder / fault, folder / "clean"))
        rows.append((fault, "pass" if found == expected else "FAIL", found.ending, incident["verdict"]))
    say(
        f"\n{table(('injected', 'result', 'the run', 'verdict'), rows)}\n\nRuns, logs and incidents are in {folder}"
    )
    if failed := [row[0] for row in rows if row[1] != "pass"]:
        raise UserError(
            f"The guard mishandled: {', '.join(failed)}. Please report it, with those folders' logs."
        )


def _ending(run: Path, clean: Path) -> str:
    lines, weights = MetricsFile(run).read(), _trained_weights(run)
    if not weights.isfinite().all():
        return "non-finite weights"
    if any("rolled_back_to" in line for line in lines):
        return "rolled back"
    if skipped := [line["step"] for line in lines if line.get("skipped")]:
        return "skipped" if skipped == [_FAULT_STEP] else f"skipped steps {skipped}"
    reference = _trained_weights(clean)
    # On a GPU the safe path runs other kernels, and Adam magnifies their rounding.
    tolerance = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    is_close = (weights - reference).float().norm() <= tolerance * reference.float().norm()
    return "equals the clean run" if is_close else "differs from the clean run"


def _trained_weights(run: Path) -> torch.Tensor:
    files = sorted(run.glob("adapter/*.safetensors")) or sorted(run.glob("final/*.safetensors"))
    return torch.cat([x.flatten() for file in files for _, x in sorted(load_file(file).items())])


if __name__ == "__main__":
    with plain_errors():
        drill(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])

"""`tt-ext drill`: injects each kind of fault into a short run, and checks what the guard and a resume make of it."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.runtime.console import table
from tt_ext.runtime.exits import Stopped
from tt_ext.runtime.files import read_json
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World, join_world

Recipe = Callable[[str, Sequence[str]], object]  # takes a config and its overrides, as `distill` does

_CHECKPOINT_STEP, _FAULT_STEP, _STEPS = 8, 10, 15
_SETTINGS = (
    f"max_steps={_STEPS}",
    f"save_every_n_steps={_CHECKPOINT_STEP}",
    "epochs=null",
    "val_data=null",
    "metric_for_best_model=null",
    "greater_is_better=null",
    "early_stopping_patience=null",
    "report_to=null",
    "seed=0",
    "guard.rollback_after=2",
)
_RESUME = ("guard.inject.fault=null", "resume_from_checkpoint=True")
_AS_CLEAN = "equals the clean run"


@dataclass(frozen=True)
class Scenario:
    fault: str | None  # for guard.inject
    ending: str  # the expected result of `_ending`
    cause: str | None = None  # the expected cause of the first incident
    steps: int = 1
    resumes_from: int | None = None  # the checkpoint that a second run is expected to go on from
    ends_the_process: bool = False
    names_the_rank: str | None = None  # how the failed job's output is expected to name the last rank


SCENARIOS = {
    "teacher_nan": Scenario("teacher_nan", "1 skipped", "teacher_forward"),
    "student_nan": Scenario("student_nan", "1 skipped", "student_forward"),
    "backward_nan": Scenario("backward_nan", "1 skipped", "student_backward"),
    "gradient_inf": Scenario("gradient_inf", "1 skipped", "gradient"),
    "fast_attention": Scenario("fast_attention", _AS_CLEAN, "fast_attention"),
    "one_off": Scenario("one_off", _AS_CLEAN, "one_off"),
    "poisoned_document": Scenario("poisoned_document", "1 skipped", "document"),
    "spike": Scenario("spike", "1 skipped", "spike"),
    "no_labels": Scenario("no_labels", "1 skipped"),
    "spikes_in_a_row": Scenario("spike", "2 skipped", "spike", steps=2),
    "teacher_nan_to_the_end": Scenario("teacher_nan", "6 skipped", "teacher_forward", steps=6),
    "divergence": Scenario("divergence", "rolled back", "weights"),
    "slow_divergence": Scenario("slow_divergence", "rolled back", "weights", steps=6),
    "signal": Scenario("signal", _AS_CLEAN, resumes_from=_FAULT_STEP),
    "damaged_checkpoint": Scenario(None, _AS_CLEAN, resumes_from=_CHECKPOINT_STEP),
    "out_of_memory": Scenario(
        "out_of_memory",
        _AS_CLEAN,
        resumes_from=_FAULT_STEP - 1,
        ends_the_process=True,
        names_the_rank="Rank {} ran out of memory",
    ),
    "hang": Scenario(
        "hang", _AS_CLEAN, resumes_from=_CHECKPOINT_STEP, ends_the_process=True, names_the_rank="rank {}"
    ),
}


def settings_for(name: str, folder: Path, overrides: Sequence[str], ranks: int) -> list[str]:
    scenario = SCENARIOS.get(name, Scenario(None, _AS_CLEAN))
    # A lasting fault goes to the first rank, which has data in every step, also at the end of an epoch.
    rank = ranks - 1 if scenario.steps == 1 else 0
    injection = {"fault": scenario.fault, "step": _FAULT_STEP, "steps": scenario.steps, "rank": rank}
    output_dir = json.dumps(str(folder / name))
    return [*overrides, *_SETTINGS, f"guard.inject={json.dumps(injection)}", f"output_dir={output_dir}"]


def play_all(distill: Recipe, folder: Path, config: str, overrides: Sequence[str]) -> None:
    """On each rank. Scenarios that kill the process were run in separate jobs before this is called."""
    with join_world(load_config(config, overrides).device) as world:
        for name in ("clean", *SCENARIOS):
            logger.info(f"Running {name}")
            settings = settings_for(name, folder, overrides, world.size)
            with (
                (folder / f"{name}.rank{world.rank}.log").open("w", encoding="utf-8") as log,
                contextlib.redirect_stdout(log),
                contextlib.redirect_stderr(log),
            ):
                _play(distill, name, folder / name, config, settings, world)
        world.on_main(lambda: _judge(folder, world.size))


def _play(
    distill: Recipe, name: str, output_dir: Path, config: str, settings: list[str], world: World
) -> None:
    scenario = SCENARIOS.get(name)
    if scenario is None or not scenario.ends_the_process:
        with contextlib.suppress(Stopped) if name == "signal" else contextlib.nullcontext():
            distill(config, settings)
    if name == "damaged_checkpoint":
        world.on_main(lambda: _flip_a_byte(output_dir / f"checkpoints/step_{_STEPS}/__0_0.distcp"))
    if scenario is not None and scenario.resumes_from is not None:
        distill(config, [*settings, *_RESUME])


def _flip_a_byte(file: Path) -> None:
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        byte = stream.read(1)[0]
        stream.seek(-1, 1)
        stream.write(bytes([byte ^ 1]))


def _judge(folder: Path, ranks: int) -> None:
    rows = []
    for name, expected in SCENARIOS.items():
        incidents = sorted(map(read_json, folder.glob(f"{name}/incidents/*/incident.json")), key=_step)
        cause, verdict = (incidents[0]["cause"], incidents[0]["verdict"]) if incidents else (None, "")
        ending = _ending(folder / name, folder / "clean")
        passed = (cause, ending) == (expected.cause, expected.ending)
        if expected.resumes_from is not None:
            line = f"Resuming from {folder / name}/checkpoints/step_{expected.resumes_from}."
            is_resumed = line in _read_log(folder / f"{name}.rank0.log")
            verdict = f"{'Resumed' if is_resumed else 'Did not resume'} from step {expected.resumes_from}."
            passed &= is_resumed
        if expected.names_the_rank is not None:
            words = expected.names_the_rank.format(ranks - 1).lower()
            passed &= words in _read_log(folder / f"{name}.job.log").lower()
        rows.append((name, "pass" if passed else "FAIL", ending, verdict or "No incident."))
    logger.info(
        f"\n{table(('injected', 'result', 'the run', 'verdict'), rows)}\n\nRuns, logs and incidents are in {folder}"
    )
    if failed := [row[0] for row in rows if row[1] != "pass"]:
        raise UserError(
            f"The guard mishandled: {', '.join(failed)}. Please report it, with those folders' logs."
        )


def _step(incident: dict[str, int]) -> int:
    return incident["step"]


def _read_log(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")


def _ending(run: Path, clean: Path) -> str:
    lines = [json.loads(line) for line in _read_log(run / "metrics.jsonl").splitlines()]
    weights = _trained_weights(run)
    if not weights.isfinite().all():
        return "non-finite weights"
    if any("rolled_back_to" in line for line in lines):
        return "rolled back"
    if skipped := sum(line.get("skipped", False) for line in lines):
        return f"{skipped} skipped"
    reference = _trained_weights(clean)
    # On a GPU the safe path runs other kernels, and Adam magnifies their rounding.
    compute_dtype = read_json(run / "run.json")["config"]["dtype"]
    tolerance = 1e-4 if compute_dtype == "fp32" else 4 * torch.finfo(torch.bfloat16).eps
    is_close = (weights - reference).float().norm() <= tolerance * reference.float().norm()
    return _AS_CLEAN if is_close else "differs from the clean run"


def _trained_weights(run: Path) -> torch.Tensor:
    files = sorted(run.glob("adapter/*.safetensors")) or sorted(run.glob("final/*.safetensors"))
    return torch.cat([x.flatten() for file in files for _, x in sorted(load_file(file).items())])


def drill(
    distill: Recipe, config: str | None, overrides: Sequence[str], ranks: int, output_dir: Path | None
) -> None:
    """On toy models unless given a config, and in this process unless asked for several ranks."""
    folder = output_dir or Path(tempfile.mkdtemp(prefix="tt_ext_drill_"))
    if any(folder.glob("*")):
        raise UserError(f"{folder} is not empty. Choose another --output-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    hang_minutes = 2.0
    if config is None:
        toys = {role: write_toy(folder / role, seed=seed) for seed, role in enumerate(("student", "teacher"))}
        sources = [f"{role}={json.dumps(str(toy))}" for role, toy in toys.items()]
        # All weights are trained: adapters alone cannot make a random model much worse than it is.
        config, overrides = "cpu_360M_to_135M", [*sources, "batch_size=2", "model.lora_rank=null", *overrides]
        hang_minutes = 0.1
    launcher = [sys.executable]
    if ranks > 1:
        launcher += ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]

    for name, scenario in SCENARIOS.items():
        if scenario.ends_the_process:
            logger.info(f"Running with {name}, in a job of its own")
            settings = settings_for(name, folder, overrides, ranks)
            if scenario.fault == "hang":
                settings.append(f"hang_timeout_minutes={hang_minutes}")
            with (folder / f"{name}.job.log").open("wb") as log:
                command = [*launcher, "-m", "tt_ext.kd_distributed", "--config", config, *settings]
                subprocess.run(command, stdout=log, stderr=log)
    as_rank = [
        "-m",
        "tt_ext.cli",
        "drill",
        "--as-rank",
        f"--output-dir={folder}",
        f"--config={config}",
        *overrides,
    ]
    if ranks == 1:
        play_all(distill, folder, config, overrides)
    elif status := subprocess.run([*launcher, *as_rank]).returncode:
        raise SystemExit(status)

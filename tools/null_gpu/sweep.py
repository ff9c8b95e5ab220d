"""Runs shipped GPU configs at full size on the null GPU, and holds the planner to their peaks.

python -m tools.null_gpu.sweep [CONFIG...] [key=value...]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tools.null_gpu.environment import SCRATCH
from tools.null_gpu.runs import RunFailed, train, with_inputs
from tt_ext.config.loading import load_config
from tt_ext.config.shipped import shipped_configs
from tt_ext.planner.hardware import GIB

_STEPS = 4  # Each kind of step comes twice, so also once the optimizer has its state.
_MOST_ABOVE = 0.1
# Pruning holds one document and one shape at a time, and no answer ever ends here.
_SHORT_STAGES = ("prune.samples=4", "prune.candidates=2", "generate.max_new_tokens=4")


def check(name: str, changes: list[str], folder: Path, scratch: Path) -> tuple[str, list[str]]:
    """Its lines of the table, and what is wrong."""
    config = load_config(name)
    gpu, ranks = config.sized_for.gpu, config.sized_for.ranks
    assert gpu is not None
    shorter = [*_SHORT_STAGES] if config.prune.is_asked_for else []
    shorter += ["on_policy.start=0.5"] if config.on_policy.start else []
    overrides = with_inputs(folder, name, [f"max_steps={_STEPS}", *shorter, *changes])
    try:
        run = train(
            folder,
            scratch,
            name,
            overrides,
            gpu=gpu,
            ranks=ranks,
            only_rank_0=ranks > 1,
            variables={"NULL_GPU_WEIGHTS_ONLY": "1"},
        )
    except RunFailed as error:
        return f"| `{name}` | failed |", [str(error)]
    command = [sys.executable, "-m", "tt_ext.cli", "plan", "--config", name, "--gpu", gpu, "--json", *changes]
    plan, end = json.loads(subprocess.run(command, check=True, capture_output=True).stdout), run.ranks[0].end
    problems = [f"{kind}: {detail}" for kind, detail in run.problems().items()]
    pruning = plan["stages"].pop("prune", None) if "stages" in plan else None
    planned = max(stage["peak"] for stage in plan.get("stages", {"": plan}).values())
    excess = planned / end["peak"] - 1
    if not 0 <= excess <= _MOST_ABOVE:
        problems.append(f"the planner's peak is off by {excess:+.1%}")
    if not plan["fits"]:
        problems.append("the planner says that it does not fit")
    sizes = " | ".join(f"{size / GIB:.2f}" for size in (end["peak"], end["peak_reserved"], planned))
    line = f"| `{name}` | {sizes} | {excess:+.1%} |"
    if pruning and run.pruning:
        figures = run.pruning["peak"], run.pruning["peak_reserved"], pruning["peak"]
        sizes = " | ".join(f"{size / GIB:.2f}" for size in figures)
        line += f"\n| its pruning | {sizes} | {figures[2] / figures[0] - 1:+.1%} |"
        if figures[2] < figures[0]:
            problems.append("the planner's peak of pruning is too low")
    return line, problems


def main() -> None:
    on_gpus = [name for name in shipped_configs() if load_config(name).sized_for.gpu]
    parser = argparse.ArgumentParser(prog="python -m tools.null_gpu.sweep", description=__doc__)
    parser.add_argument("configs", nargs="*", help="all by default. Any key=value is an override for each.")
    parser.add_argument("--scratch", type=Path, default=SCRATCH, help="for the driver, caches and logs")
    given = parser.parse_args()
    changes = [word for word in given.configs if "=" in word]
    names = [word for word in given.configs if "=" not in word] or on_gpus
    if unknown := set(names) - set(on_gpus):
        parser.error(f"{min(unknown)} is not a shipped GPU config. Choose from: {', '.join(on_gpus)}")
    given.scratch.mkdir(parents=True, exist_ok=True)
    print("On the null GPU, which is not a GPU. GiB per rank:\n")
    print("| config | peak | reserved | planner | difference |\n| --- | --- | --- | --- | --- |", flush=True)
    failures = []
    for name in names:
        with tempfile.TemporaryDirectory(dir=given.scratch.resolve()) as folder:
            line, problems = check(name, changes, Path(folder), given.scratch)
            for file in ("output.txt", "rank_0.json"):
                with suppress(FileNotFoundError):  # A run that fails early has no record.
                    shutil.copy(Path(folder) / file, given.scratch / f"{name}.{file}")
        print(line, flush=True)
        failures += [f"{name}: {problem}" for problem in problems]
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

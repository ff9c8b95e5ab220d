"""Starts a drill: on toy models unless given a config, in this process unless asked for several ranks."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tt_ext.errors import UserError
from tt_ext.guard.drill import run
from tt_ext.guard.drill.toys import write_toy
from tt_ext.runtime.logging import logger


def drill(config: str | None, overrides: Sequence[str], ranks: int, output_dir: Path | None) -> None:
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

    for name, scenario in run.SCENARIOS.items():
        if scenario.ends_the_process:
            logger.info(f"Running with {name}, in a job of its own")
            settings = run.settings_for(name, folder, overrides, ranks)
            if scenario.fault == "hang":
                settings.append(f"hang_timeout_minutes={hang_minutes}")
            with (folder / f"{name}.job.log").open("wb") as log:
                command = [*launcher, "-m", "tt_ext.kd_distributed", "--config", config, *settings]
                subprocess.run(command, stdout=log, stderr=log)
    if ranks == 1:
        run.drill(folder, config, overrides)
    elif status := subprocess.run(
        [*launcher, "-m", run.__name__, str(folder), config, *overrides]
    ).returncode:
        raise SystemExit(status)

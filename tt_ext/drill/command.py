"""Starts a drill: on toy models unless given a config, in this process unless asked for several."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tt_ext.drill import run
from tt_ext.drill.toys import write_toy
from tt_ext.errors import UserError


def drill(config: str | None, overrides: Sequence[str], ranks: int, output_dir: Path | None) -> None:
    folder = output_dir or Path(tempfile.mkdtemp(prefix="tt_ext_drill_"))
    if any(folder.glob("*")):
        raise UserError(f"{folder} is not empty. Choose another --output-dir.")
    if config is None:
        toys = {role: write_toy(folder / role, seed=seed) for seed, role in enumerate(("student", "teacher"))}
        sources = [f"{role}={json.dumps(str(toy))}" for role, toy in toys.items()]
        config, overrides = "cpu_360M_to_135M", [*sources, "batch_size=2", *overrides]
    if ranks == 1:
        run.drill(folder, config, overrides)
        return
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    if status := subprocess.run([*launcher, "-m", run.__name__, str(folder), config, *overrides]).returncode:
        raise SystemExit(status)

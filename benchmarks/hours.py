"""Compares the planner's time with that of a real run on one CPU core, by CPU time.

python -m benchmarks.hours data=FILE val_data=0.005 max_steps=6 [key=value ...]
"""

import io
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.common import BASELINE
from tt_ext.cli import main as tt_ext
from tt_ext.planner.roofline import BANDWIDTH_SHARE, MATMUL_SHARE
from tt_ext.runtime import onednn
from tt_ext.runtime.console import table
from tt_ext.training import distill
from tt_ext.training.best_checkpoint import BestCheckpoint
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.trainer import Trainer
from tt_ext.training.weight_history import CheckpointHistory

_TIMED = [
    (Trainer, "_train_step", "steps"),
    (Rollouts, "replace_answers", "sampling"),
    (Trainer, "_validate", "validation"),
    (CheckpointHistory, "score_current", "scoring checkpoints"),
    (BestCheckpoint, "score_before_saving", "scoring checkpoints"),
    (BestCheckpoint, "choose", "scoring checkpoints"),
]


def best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measured_rates() -> tuple[float, float]:
    """TFLOP/s of a large matrix product, and GB/s of a sum."""
    square, large = torch.randn(2048, 2048), torch.randn(2**26)
    with onednn.OneDnnLinears() if onednn.is_usable() else nullcontext():  # as a run multiplies
        tflops = 2 * len(square) ** 3 / best_seconds(lambda: F.linear(square, square)) / 1e12
    return tflops, large.nbytes / best_seconds(large.sum) / 1e9


def planned_seconds(overrides: list[str], tflops: float, bandwidth: float) -> Counter[str]:
    peaks = [f"--tflops={tflops}", f"--bandwidth={bandwidth}"]
    with redirect_stdout(io.StringIO()) as output:
        tt_ext(["plan", "--config", BASELINE, "--json", *peaks, *overrides])
    seconds: Any = Counter()
    for name, part in json.loads(output.getvalue())["speed_estimate"]["parts"].items():
        group = name.partition(":")[0]
        seconds[group if group in {kind for _, _, kind in _TIMED} else "steps"] += 3600 * part["hours"]
    return seconds


def real_seconds(overrides: list[str]) -> Counter[str]:
    """Each part's own time, without that of the parts that it calls."""
    seconds: Any = Counter()

    def timed(method: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time() - seconds.total()
            result = method(*args, **kwargs)
            own = time.process_time() - seconds.total() - start
            seconds[part] += own
            return result

        return call

    for owner, name, part in _TIMED:
        mock.patch.object(owner, name, timed(getattr(owner, name), part)).start()
    start = time.process_time()
    distill(BASELINE, overrides)
    print(
        f"Not planned: {time.process_time() - start - seconds.total():.1f} s of loading, saving and exporting."
    )
    return seconds


def main() -> None:
    torch.set_num_threads(1)
    tflops, bandwidth = measured_rates()
    print(f"Measured: {tflops:.3f} TFLOP/s and {bandwidth:.1f} GB/s.")
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"output_dir={folder}/run", *sys.argv[1:]]
        columns = {
            "planned, with these as peaks": planned_seconds(overrides, tflops, bandwidth),
            "planned, with these as the rates": planned_seconds(
                overrides, tflops / MATMUL_SHARE, bandwidth / BANDWIDTH_SHARE
            ),
            "real": real_seconds(overrides),
        }
    rows = [(part, *(f"{each[part]:.1f}" for each in columns.values())) for part in columns["real"]]
    rows.append(("all", *(f"{each.total():.1f}" for each in columns.values())))
    print(table(("seconds", *columns), rows))


if __name__ == "__main__":
    main()

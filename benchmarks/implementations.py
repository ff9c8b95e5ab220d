"""The same training step of SmolLM2 on torchtune's modules and on transformers', in turns in one process."""

import os
import statistics
import time
from unittest import mock

from benchmarks.common import BASELINE, DEVICE, agree, read_lines, wait, write_lines
from tt_ext.config.loading import load_config
from tt_ext.models.build import FORCE_TRANSFORMERS
from tt_ext.runtime.world import World
from tt_ext.training.setup import build_run
from tt_ext.training.step import TrainingStep, count_tokens

_ROUNDS = 5  # after one that warms up
# CPU time does not count the time that other processes take.
_clock = time.process_time if DEVICE.type == "cpu" else time.perf_counter


def measure(data, scratch):
    file = write_lines(scratch / "rows.jsonl", read_lines(data)[:40])
    runs = {
        name: _build(file, scratch / name, name == "transformers") for name in ("torchtune", "transformers")
    }
    seconds, tokens = {name: [] for name in runs}, 0
    for number in range(_ROUNDS + 1):
        microbatches, metrics = [runs["torchtune"].data.train[number]], {}
        for name in sorted(runs, reverse=number % 2 == 1):  # Neither always goes first.
            step = TrainingStep(runs[name], 1, {0: microbatches}, count_tokens(microbatches), has_labels=True)
            started = _clock()
            metrics[name] = step.forward_backward(runs[name].mode)
            wait()
            if number:
                seconds[name].append(_clock() - started)
        agree("The loss on transformers' modules", metrics["transformers"].loss, metrics["torchtune"].loss)
        tokens += count_tokens(microbatches) if number else 0
    ratios = [old / new for old, new in zip(seconds["torchtune"], seconds["transformers"], strict=True)]
    return {
        "tokens_per_second": {name: tokens / sum(found) for name, found in seconds.items()},
        "median_ratio": statistics.median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
    }


def _build(data, folder, on_transformers):
    settings = [f"data={data}", "val_data=null", f"output_dir={folder}", f"device={DEVICE.type}"]
    with mock.patch.dict(os.environ, {FORCE_TRANSFORMERS: str(int(on_transformers))}):
        return build_run(load_config(BASELINE, settings), World(DEVICE))

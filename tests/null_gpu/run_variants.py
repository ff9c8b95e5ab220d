"""On the null GPU: a toy run for each variant, which is a model type and overrides. All share one start-up."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

from support.families import write_tiny
from support.runs import Runner, Toys

from tools.null_gpu import counters
from tt_ext.report import charts
from tt_ext.training.replay import replay
from tt_ext.training.step import TrainingStep

SETTINGS = ("device=cuda", "dtype=bf16", "attention.backend=sdpa", "val_data=0.2", "max_steps=3")
SAMPLING = "on_policy={fraction: 0.34, max_new_tokens: 20}"
forward_backward = TrainingStep.forward_backward


def with_a_bad_second_step(step, mode, *arguments):
    """No value is ever bad here, so `guard.inject` would go unnoticed."""
    metrics = forward_backward(step, mode, *arguments)
    return metrics._replace(loss=math.nan) if step.number == 2 and mode.fused_loss else metrics


root, *variants = sys.argv[1:]
charts.CHARTS, found = (), {}
for number, variant in enumerate(variants):
    family, *overrides = variant.split()
    folder, before = Path(root) / str(number), counters.totals()
    sizes = {"intermediate_size": 64} if "qat." in variant else {}  # whole blocks of 32
    run = Runner(Toys(*(write_tiny(folder / str(seed), family, seed, **sizes) for seed in (0, 1))), folder)
    with mock.patch.object(TrainingStep, "forward_backward", with_a_bad_second_step):
        output = run(*SETTINGS, SAMPLING, *overrides)
        cause = replay(output.folder / "incidents/step_2").cause
    after = counters.totals()
    found[variant] = {
        "incidents": output.column("incident"),
        "replayed": cause,
        "has_graphs": after["graph_replays"] > before["graph_replays"],
        "refused_calls": after["refused_calls"] - before["refused_calls"],
    }
print(json.dumps(found))

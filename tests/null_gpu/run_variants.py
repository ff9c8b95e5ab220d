"""On the null GPU: a toy run for each variant, which is a model type and overrides. All share one start-up."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

from support.families import write_tiny
from support.runs import Runner, Toys

from tools.null_gpu import counters
from tt_ext.api import compress
from tt_ext.guard.toys import write_toy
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
        "packed": json.loads((output.folder / "run.json").read_text())["packed"],
        "has_graphs": after["graph_replays"] > before["graph_replays"],
        "refused_calls": after["refused_calls"] - before["refused_calls"],
    }

# All stages, with each kind of cut.
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
settings = [
    f"teacher={write_toy(Path(root) / 'big', **sizes)}",
    f"output_dir={Path(root) / 'stages'}",
    *SETTINGS,
]
settings += [
    "prune={hidden_size: 32, intermediate_size: 64, num_attention_heads: 2, num_hidden_layers: 1, samples: 4}"
]
before = counters.totals()
with mock.patch.object(charts, "quality_against_size", return_value=None):
    result = compress(
        "cpu_360M_compress", [*settings, "max_steps=1", "val_data=0.03", "generate.max_new_tokens=2"]
    )
found["compress"] = {
    "models": list(result.models),
    "has_file": result.gguf_file.is_file(),
    "refused_calls": counters.totals()["refused_calls"] - before["refused_calls"],
}
print(json.dumps(found))

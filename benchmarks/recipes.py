"""Our recipe and torchtune's, each through the real `tune run`, with their steps in one form."""

import re
import sys

from benchmarks.common import BASELINE, DEVICE, HERE, STUDENT, TEACHER, TUNE, read_lines, run
from tt_ext.runtime.hub import model_folder

_TUNE_WITHOUT_ONEDNN = [
    sys.executable,
    "-c",
    "import torch; torch.backends.mkldnn.enabled = False; from torchtune._cli.tune import main; main()",
    "run",
]


def ours(folder, data, *overrides, recipe="kd_distributed", onednn=True):
    settings = [
        f"data={data}",
        f"output_dir={folder}",
        f"device={DEVICE.type}",
        "val_data=null",
        "shuffle=False",
    ]
    tune = TUNE if onednn else _TUNE_WITHOUT_ONEDNN
    _, peak = run([*tune, f"tt_ext/{recipe}", "--config", BASELINE, *settings, *overrides])
    steps = read_lines(folder / "metrics.jsonl") if recipe == "kd_distributed" else []
    return {
        "steps": steps,
        "peak_gib": peak if DEVICE.type == "cpu" or not steps else steps[-1]["peak_memory_gib"],
    }


def stock(folder, data, *overrides):
    models = [
        f"student={model_folder(STUDENT, weights=True)}",
        f"teacher={model_folder(TEACHER, weights=True)}",
    ]
    settings = [*models, f"data={data}", f"output_dir={folder}", f"device={DEVICE.type}"]
    _, peak = run(
        [
            *TUNE,
            "knowledge_distillation_single_device",
            "--config",
            HERE / "stock_kd.yaml",
            *settings,
            *overrides,
        ]
    )
    steps = [
        {name.removesuffix("_per_gpu"): float(value) for name, value in re.findall(r"(\w+):(\S+)", line)}
        for line in (folder / "log.txt").read_text().splitlines()
    ]
    return {"steps": steps, "peak_gib": max(step.get("peak_memory_alloc", peak) for step in steps)}

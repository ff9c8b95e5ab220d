"""The CPU time of a step with `qat.scheme=q4_0`, over that of the same step without it. The two take turns.

python -m benchmarks.qat.step [PAIRS]
"""

import sys
import tempfile
import time

import numpy as np
import torch

from tt_ext.config.loading import load_config
from tt_ext.data.samples import document
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.world import World
from tt_ext.training import setup
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.step import TrainingStep, count_tokens

TOKENS = 512  # in a step. The rounding takes as long for any number.
PLAIN = ("qat.scheme=null", "qat.calibration_tokens=0")
CASES = {
    "all weights, with trained scales": (),
    "LoRA of rank 16": ("model.lora_rank=16", "qat.calibration_tokens=0"),
}


def stepper(*overrides):
    config = load_config("cpu_135M_to_q4_0", [f"output_dir={tempfile.gettempdir()}", *overrides])
    with captured_logs():
        models = setup.build_models(config, World(torch.device("cpu")), for_training=True)
        run = setup.build_run_without_data(config, models)
    optimizer = ScheduledOptimizer(run.config, run.student.trainable().values(), total_steps=100)
    batches = [[document(np.random.default_rng(0).integers(1000, size=TOKENS), np.ones(TOKENS))]]

    def step():
        started = time.process_time()
        metrics = TrainingStep(run, 1, {0: batches}, count_tokens(batches), True).forward_backward(run.mode)
        optimizer.update(metrics.grad_norm)
        optimizer.advance()
        return time.process_time() - started

    return step


def main(pairs=5):
    torch.set_num_threads(1)
    for name, overrides in CASES.items():
        steps = stepper(*overrides), stepper(*overrides, *PLAIN)
        for _ in range(int(pairs)):
            rounded, plain = (step() for step in steps)
            print(f"{name}: {rounded:.2f} s over {plain:.2f} s is {rounded / plain:.2f}", flush=True)
        del steps


if __name__ == "__main__":
    main(*sys.argv[1:])

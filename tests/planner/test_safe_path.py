"""The guard's retry of a bad step fits in the memory that the planner has promised."""

import pytest
import torch
from support.peaks import measured_peak
from support.runs import CONFIG, Toys, inject, write_lines

from tt_ext.config.loading import load_config
from tt_ext.guard.toys import write_toy
from tt_ext.planner.hardware import Hardware
from tt_ext.planner.simulation import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "checkpointing"),
    [("bf16", True), *(pytest.param("fp16", x, marks=pytest.mark.soak) for x in (False, True))],
)
def test_a_step_that_is_retried_stays_within_the_estimate(tmp_path, dtype, checkpointing):
    sizes = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 4}
    toys = Toys(write_toy(tmp_path / "student", **sizes), write_toy(tmp_path / "teacher", seed=1, **sizes))
    data = write_lines(tmp_path / "full.jsonl", [{"input_ids": [7] * 512}] * 2)
    settings = (f"data={data}", f"dtype={dtype}", f"enable_activation_checkpointing={checkpointing}")
    overrides = toys.settings(tmp_path / "out", *settings, inject("one_off", step=2))
    estimate = simulate(load_config(CONFIG, overrides), Hardware(None, 1)).peak
    assert measured_peak(overrides, torch.device("cpu")) == pytest.approx(estimate, rel=0.1)

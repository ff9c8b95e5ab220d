import pytest
import torch
from support.families import write_tiny
from support.peaks import measured_peak
from support.runs import CONFIG, Toys, write_lines

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.planner.hardware import Hardware
from tt_ext.planner.simulation import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("family", "most"), [("qwen3_moe", 1.1), ("lfm2", 1.2)])
@pytest.mark.soak
def test_the_estimate_is_near_the_measured_peak(toys, tmp_path, family, most):
    pair = Toys(write_tiny(tmp_path / "student", family, hidden_size=128), toys.teacher)
    data = write_lines(tmp_path / "full.jsonl", [{"input_ids": list(range(3, 259)) * 2}] * 2)
    overrides = pair.settings(tmp_path / "out", f"data={data}")
    estimate = simulate(load_config(CONFIG, overrides), Hardware(None, 1)).peak
    assert 0.9 <= estimate / measured_peak(overrides, torch.device("cpu")) <= most


def test_a_model_that_loops_over_its_chosen_experts_is_refused(toys, tmp_path):
    pair = Toys(toys.student, write_tiny(tmp_path / "teacher", "dbrx"))
    with pytest.raises(UserError, match="planner cannot size"):
        simulate(load_config(CONFIG, pair.settings(tmp_path / "out")), Hardware(None, 1))

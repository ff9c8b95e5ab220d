import itertools
import json

import pytest
import torch
from support.peaks import measured_peak
from support.processes import TORCHRUN, execute
from support.runs import ALL_WEIGHTS, CONFIG, Toys, write_lines

from tt_ext.config.loading import load_config
from tt_ext.guard.toys import write_toy
from tt_ext.planner.hardware import Hardware
from tt_ext.planner.simulation import simulate

pytestmark = pytest.mark.soak

CASES = list(itertools.product(["model.lora_rank=16", ALL_WEIGHTS], [False, True]))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("planned")
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "head_dim": 64,
        "vocab_size": 2000,
    }
    toys = Toys(write_toy(root / "student", **sizes), write_toy(root / "teacher", seed=1, **sizes))
    data = write_lines(root / "full.jsonl", [{"input_ids": [7] * 512}] * 4)

    def of(case, ranks):
        folder = root / f"{CASES.index(case)}_{ranks}"
        return toys.settings(folder, f"data={data}", case[0], f"enable_activation_checkpointing={case[1]}")

    return of


@pytest.fixture(scope="module")
def on_two_ranks(settings, tmp_path_factory):
    file = tmp_path_factory.mktemp("peaks") / "runs.json"
    file.write_text(json.dumps([settings(case, 2) for case in CASES]))
    said = execute([*TORCHRUN, "--nproc_per_node=2", "-m", "support.peaks", file])
    return dict(zip(CASES, json.loads(said.partition("PEAKS ")[2].splitlines()[0]), strict=True))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_estimate_is_within_a_tenth_of_the_measured_peak(settings, on_two_ranks, case, ranks):
    overrides = settings(case, ranks)
    measured = on_two_ranks[case] if ranks == 2 else measured_peak(overrides, torch.device("cpu"))
    estimate = simulate(load_config(CONFIG, overrides), Hardware(None, ranks)).peak
    print(f"estimate / measured = {estimate / measured:.3f}")
    assert estimate == pytest.approx(measured, rel=0.1)

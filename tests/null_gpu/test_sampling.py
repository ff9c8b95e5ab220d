"""What the sampler launches for the LoRA student of h100_8B_to_3B, with 64 prompts of 500 tokens."""

import json
import sys
from pathlib import Path

import pytest
from support.processes import execute

from tools.null_gpu.environment import environment
from tools.null_gpu.inputs import write_model

LAYERS = 28
# The launches are those of a whole call for one token, so they include merging the adapters.
LIMITS = {("decode", "graph_nodes"): 600, ("prefill", "launches"): 3000}


@pytest.fixture
def count(tmp_path, scratch):
    def run(*depths, gpu="h100", **fields):
        name = "meta-llama/Llama-3.2-3B-Instruct"
        folders = [write_model(tmp_path / str(n), name, 512, num_hidden_layers=n, **fields) for n in depths]
        command = [sys.executable, Path(__file__).with_name("count_sampling.py"), *folders]
        found, warnings = json.loads(execute(command, **environment(scratch, gpu)).splitlines()[-1])
        assert warnings == []
        for calls in found:
            assert calls["decode"]["graph_replays"] > 0
            for name, counted in calls.items():
                assert counted["graph_breaks"] == counted["refused_calls"] == 0
                assert name == "first" or counted["compiles"] == counted["allocated"] == 0, name
        assert found[0]["first"]["compiles"] == 2  # a layer, and the rounding of merged weights
        return found

    return run


@pytest.mark.slow
def test_counts_extrapolated_from_one_layer_and_two(count):
    one, two = count(1, 2)
    for (call, name), limit in LIMITS.items():
        each_layer = two[call][name] - one[call][name]
        assert 0 < each_layer < (limit - one[call][name]) / (LAYERS - 1), name


@pytest.mark.soak
@pytest.mark.parametrize("fields", [{}, {"hidden_act": "gelu"}], ids=["torchtune", "transformers"])
def test_counts_at_full_size(count, fields):
    (calls,) = count(LAYERS, **fields)
    print({name: calls[call][name] for call, name in LIMITS})
    for (call, name), limit in LIMITS.items():
        assert calls[call][name] < limit, name


@pytest.mark.soak
def test_a_t4_samples_in_fp16_without_the_kernel(count):
    (calls,) = count(1, gpu="t4")
    assert calls["prefill"]["launches"] > 64 * 3  # It attends to one prompt at a time.

"""CUDA graphs against eager decoding."""

import numpy as np
import pytest
import torch
from support.families import write_tiny
from support.graphs import graphed
from support.runs import CONFIG

from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import LocalGenerator
from tt_ext.guard.toys import write_toy
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_graphs_sample_as_eager_decoding_does(device, tmp_path, family, record_property):
    folder = write_toy(tmp_path / "model") if family == "llama" else write_tiny(tmp_path / "model", family, 0)
    model, world = (
        build_model(model_config(load_config(CONFIG, [f"student={folder}"])), torch.float32),
        World(device),
    )
    model.load(LoadOptions(world))
    longest = 300 if device.type == "cuda" else 6  # 300 needs a second graph.
    requests = [Request(np.arange(5, 9 + n), longest // (1 + n % 3), seed=n) for n in range(5)]
    generator, params = graphed(model, world, 2), SamplingParams(top_p=0.9)
    eager = complete_all(
        LocalGenerator(model, world, ExecutionMode(), 2, fixed_shapes=True), requests, params
    )
    for _ in range(2):  # As in on-policy steps, each call captures its graphs anew.
        assert complete_all(generator, requests, params) == eager
    record_property("figures", {"fallback": generator.graphs.failure})
    # Whether experts make the host wait depends on the GPU and the dtype.
    assert generator.graphs.failure is None or (family == "qwen3_moe" and "waits" in generator.graphs.failure)

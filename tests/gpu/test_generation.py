"""CUDA graphs against eager decoding, and the time of a token for h100_8B_to_3B's models, with random weights."""

import time

import numpy as np
import pytest
import torch
from support.families import write_tiny
from support.graphs import RecordedGraphs
from support.runs import CONFIG

from tt_ext.commands.drill.toys import write_toy
from tt_ext.commands.plan.known_models import KNOWN
from tt_ext.config.loading import load_config
from tt_ext.distributed.world import World
from tt_ext.generation.cuda_graphs import GraphedSteps
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import LocalGenerator, local_generator
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.utils.device import gpu_info
from tt_ext.utils.execution_mode import ExecutionMode
from tt_ext.utils.files import write_json

GOAL_MS = 5
TINY = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
}


def graphed(model, world, batch_size):
    if world.device.type == "cuda":
        return local_generator(model, world, ExecutionMode(), batch_size)
    return LocalGenerator(
        model, world, ExecutionMode(), batch_size, True, GraphedSteps(RecordedGraphs(), "toy")
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_graphs_sample_as_eager_decoding_does(device, tmp_path, family, record_property):
    folder = write_toy(tmp_path / "model") if family == "llama" else write_tiny(tmp_path / "model", family, 0)
    model, world = (
        build_model(load_config(CONFIG, [f"student={folder}"]), "model", torch.float32),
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


@pytest.mark.parametrize(("role", "key"), [("student", "model"), ("teacher", "teacher_model")])
def test_the_time_of_a_token(device, tmp_path, role, key, record_property):
    """The 3B student has LoRA, and the 8B teacher has none. A token is one step of the whole batch."""
    gpu, world = gpu_info(device), World(device)
    if gpu and (gpu.memory < 38 * 2**30 or gpu.capability < (8, 0)):
        pytest.skip("needs bf16 and a 40 GB GPU")
    fields = KNOWN[getattr(load_config("h100_8B_to_3B"), role)] | ({} if gpu else TINY)
    extra = {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    write_json(tmp_path / "config.json", fields | extra)
    config = load_config("h100_8B_to_3B", [f"{role}={tmp_path}", "compile=False"])
    model = build_model(config, key, torch.bfloat16, frozen=role == "teacher")
    model.prepare(LoadOptions(world))
    with device:
        model.allocate()
    for parameter in model.module.parameters():
        parameter.data.normal_(std=0.02) if parameter.dim() > 1 else parameter.data.fill_(1)
    batch_size, prompt_length, num_tokens = (64, 256, 512) if gpu else (2, 8, 8)
    prompts = np.random.randint(500, size=(batch_size, prompt_length))
    generator = graphed(model, world, batch_size)

    def seconds(generator, num_tokens):
        requests = [Request(prompt, num_tokens, seed) for seed, prompt in enumerate(prompts)]
        started = time.perf_counter()
        completions = complete_all(generator, requests, SamplingParams())
        assert [len(completion.tokens) for completion in completions] == [num_tokens] * batch_size
        return time.perf_counter() - started

    seconds(generator, 4)  # warm-up
    set_up, whole = seconds(generator, 1), seconds(generator, num_tokens)
    eager = seconds(LocalGenerator(model, world, ExecutionMode(), batch_size, fixed_shapes=True), num_tokens)
    figures = {"goal_ms": GOAL_MS, "merge_and_prefill_seconds": set_up, "seconds": whole}
    for name, total in (("ms_per_token", whole), ("eager_ms_per_token", eager)):
        figures[name] = 1000 * (total - set_up) / (num_tokens - 1)
    record_property("figures", figures)
    assert generator.graphs.failure is None

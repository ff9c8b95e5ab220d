"""The shipped step: two checks that need the whole GPU, then its time beside its peers', and that of sampling."""

import itertools
import math
import time
import warnings
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import full_size
from support.graphs import graphed

from benchmarks import headline
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import LocalGenerator
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.planner.hardware import GIB, Hardware
from tt_ext.planner.simulation import simulate
from tt_ext.runtime.device import gpu_info, tensor_peak
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

GOAL_MS = 5


def test_a_step_waits_for_the_gpu_once(timings, record_property, device):
    if device.type != "cuda":
        pytest.skip("only CUDA reports its syncs")
    config = timings.config()
    run = full_size.random_run(config, World(device))
    with closing(headline.training_steps(run, full_size.packs_for(config))) as steps:
        list(itertools.islice(steps, full_size.WARM_UP))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                next(steps)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]
    record_property("figures", {"host_syncs": syncs})
    assert len(syncs) == 1


def test_the_planner_against_the_allocator(timings, record_property, device):
    eager = replace(timings.config(), compile=False)
    measured = tensor_peak(lambda: full_size.time_ours(eager, World(device), supervised=1.0), device) / GIB
    estimate = simulate(eager, Hardware(gpu_info(device), 1)).peak / GIB
    record_property("figures", {"estimate_gib": estimate, "measured_gib": measured})
    assert estimate == pytest.approx(measured, rel=0.1 if device.type == "cuda" else 0.5)


def test_the_shipped_config(timings, record):
    record(timings.shipped)
    assert math.isfinite(timings.shipped["kd_loss"])


def test_stock_torchtune(timings, record, device):
    record(full_size.time_peer(full_size.time_torchtune, timings.config(), device), is_ours=False)


@pytest.mark.parametrize(("role", "key"), [("student", "model"), ("teacher", "teacher_model")])
def test_the_time_of_a_token(device, tmp_path, role, key, record_property):
    """The 3B student has LoRA, and the 8B teacher has none. A token is one step of the whole batch."""
    gpu, world = gpu_info(device), World(device)
    if gpu and (gpu.memory < 38 * 2**30 or gpu.capability < (8, 0)):
        pytest.skip("needs bf16 and a 40 GB GPU")
    models = headline.model_overrides(tmp_path, **({} if gpu else full_size.TINY))
    config = load_config(headline.CONFIG, [*models, "compile=False"])
    model = build_model(model_config(config, role), torch.bfloat16, frozen=role == "teacher")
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


def test_trl(timings, record, device, toys):
    for package in ("trl", "peft"):
        pytest.importorskip(package, reason=f"{package} is not installed, so TRL is not timed")
    record(full_size.time_peer(full_size.time_trl, timings.config(), device, toys.student), is_ours=False)

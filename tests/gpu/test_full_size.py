"""Times the step of h100_8B_to_3B with each choice on and off, and beside its peers, the most valuable first.

`speed` in each result is relative to the shipped config's step, which is timed first.
"""

import itertools
import json
import math
import os
import subprocess
import time
import warnings
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import full_size
from support.processes import TORCHRUN, started

from benchmarks import headline
from tt_ext.attention.selection import NoUsableBackend
from tt_ext.commands.plan.hardware import GIB, Hardware
from tt_ext.commands.plan.simulation import simulate
from tt_ext.compat.pytorch import allow_recompiles
from tt_ext.config.loading import load_config
from tt_ext.distributed.world import World
from tt_ext.utils.device import gpu_info, tensor_peak

# No timing starts after this many seconds. The other GPU tests need the rest of ten minutes.
BUDGET_SECONDS = float(os.environ.get("GPU_TIMING_SECONDS", 420))
TINY = {
    "vocab_size": 500,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}
SYSTEM_PROMPT = 0.15  # of each document, for prefix sharing


class Timings:
    def __init__(self, folder, device):
        self.device, self.deadline, self.default = device, time.monotonic() + BUDGET_SECONDS, None
        on_gpu = device.type == "cuda"
        self.overrides = [
            *headline.model_overrides(folder, **({} if on_gpu else TINY)),
            f"device={device.type}",
        ]
        if not on_gpu:
            # Tracing takes seconds, so a rehearsal compiles only where compile is the choice that is timed.
            small = ("tokenizer.max_seq_len=128", "model.lora_rank=8", "gradient_accumulation_steps=1")
            self.overrides += [*small, "compile=False"]

    def config(self, *overrides):
        return load_config(headline.CONFIG, [*self.overrides, *overrides])

    def ours(self, *overrides, **options):
        full_size.free_memory(self.device)
        return full_size.time_ours(self.config(*overrides), World(self.device), **options)


@pytest.fixture(scope="module")
def all_timings(tmp_path_factory, device):
    if (gpu := gpu_info(device)) and gpu.memory < 70 * GIB:
        pytest.skip("needs an 80 GB GPU")
    allow_recompiles(256)  # The variants share their compiled graphs, and none may fall back to eager.
    yield Timings(tmp_path_factory.mktemp("full_size"), device)
    torch._dynamo.reset()
    full_size.free_memory(device)


@pytest.fixture
def timings(all_timings, device):
    if time.monotonic() > all_timings.deadline:
        pytest.skip(f"GPU_TIMING_SECONDS={BUDGET_SECONDS:g} is spent")
    full_size.free_memory(device)
    return all_timings


@pytest.fixture
def record(timings, record_property):
    def record(figures, is_ours=True):
        """Writes the figures, and only then checks that they are of the same work."""
        default = timings.default
        speed = {"speed": default["step_seconds"] / figures["step_seconds"]} if default else {}
        record_property("figures", figures | speed)
        if default and "class_loss" in figures:
            # A peer draws other random weights, and so agrees only roughly.
            assert figures["class_loss"] == pytest.approx(
                default["class_loss"], rel=0.02 if is_ours else 0.05
            )

    return record


def test_the_shipped_config(timings, record):
    timings.default = timings.ours()
    record(timings.default)
    assert math.isfinite(timings.default["kd_loss"])


def test_stock_torchtune(timings, record, device):
    record(full_size.time_peer(full_size.time_torchtune, timings.config(), device), is_ours=False)


@pytest.mark.parametrize("models", ["both", "teacher"])
def test_fp8(timings, record, device, models):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs capability 8.9")
    record(figures := timings.ours(f"fp8_matmul={models}"))
    if timings.default:
        assert figures["kd_loss"] != timings.default["kd_loss"], "fp8 had no effect"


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


def test_without_prefetch(timings, record):
    record(timings.ours(prefetch=False))


def test_frozen_weights_replicated_and_sharded(timings, record_property, device, tmp_path):
    ranks = torch.cuda.device_count() if device.type == "cuda" else 2
    if ranks < 2:
        pytest.skip("needs two GPUs")
    command = [
        *TORCHRUN,
        f"--nproc_per_node={ranks}",
        "-m",
        "support.full_size",
        tmp_path,
        *timings.overrides,
    ]
    try:
        with started(command) as process:
            said, _ = process.communicate(timeout=max(120, timings.deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        pytest.skip(f"GPU_TIMING_SECONDS={BUDGET_SECONDS:g} ran out")
    finally:
        found = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
        record_property("figures", {"ranks": ranks, **found})
    assert process.returncode == 0, said
    assert found["replicate"]["class_loss"] == pytest.approx(found["shard"]["class_loss"], rel=0.05)


def test_trl(timings, record, device, toys):
    for package in ("trl", "peft"):
        pytest.importorskip(package, reason=f"{package} is not installed, so TRL is not timed")
    record(full_size.time_peer(full_size.time_trl, timings.config(), device, toys.student), is_ours=False)


def test_the_other_setting_of_compile(timings, record):
    compiles = not timings.config().compile
    record(timings.ours(f"compile={compiles}") | {"compile": compiles})


def test_prefix_sharing_on_and_off(timings, record_property):
    found = {}
    for name, threshold in {"on": 0.0, "off": 1.0}.items():
        with mock.patch("tt_ext.data.batch.min_shared_fraction", return_value=threshold):
            found[name] = timings.ours(shared=SYSTEM_PROMPT)
    on, off = found.values()
    record_property("figures", found | {"on_over_off": off["step_seconds"] / on["step_seconds"]})
    assert on["class_loss"] == pytest.approx(off["class_loss"], rel=0.01)


@pytest.mark.parametrize("backend", ["varlen", "flex", "sdpa"])
def test_attention(timings, record, device, backend):
    """Last, since each back end takes a compile, and every run times them for itself."""
    if device.type == "cpu" and backend != "sdpa":
        pytest.skip("it has no backward pass on the CPU")
    try:
        record(timings.ours(f"attention.backend={backend}"))
    except NoUsableBackend as error:
        pytest.skip(str(error))

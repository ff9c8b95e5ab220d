"""The step with each choice on and off, the most valuable first. A `speed` above 1 argues for another default."""

import json
from unittest import mock

import pytest
import torch
from support.processes import TORCHRUN, execute

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.selection import NoUsableBackend, choose
from tt_ext.attention.tiles import DTYPES
from tt_ext.config.schema import AttentionConfig

SYSTEM_PROMPT = 0.15  # of each document, for prefix sharing


def test_without_prefetch(timings, record):
    record(timings.ours(prefetch=False))


@pytest.mark.parametrize("models", ["both", "teacher"])
def test_fp8(timings, record, device, models):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 needs capability 8.9")
    record(figures := timings.ours(f"fp8_matmul={models}"))
    assert figures["kd_loss"] != timings.shipped["kd_loss"], "fp8 had no effect"


def test_the_other_setting_of_compile(timings, record):
    compiles = not timings.config().compile
    record(timings.ours(f"compile={compiles}") | {"compile": compiles})


def test_frozen_weights_replicated_and_sharded(timings, record_property, device, tmp_path):
    ranks = torch.cuda.device_count() if device.type == "cuda" else 2
    if ranks < 2:
        pytest.skip("needs two GPUs")
    launch = [*TORCHRUN, f"--nproc_per_node={ranks}", "-m", "support.full_size"]
    try:
        execute([*launch, tmp_path, *timings.overrides], TRITON_INTERPRET=0)
    finally:
        found = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
        record_property("figures", {"ranks": ranks, **found})
    assert found["replicate"]["class_loss"] == pytest.approx(found["shard"]["class_loss"], rel=0.05)


def test_prefix_sharing_on_and_off(timings, record_property):
    found = {}
    for name, threshold in {"on": 0.0, "off": 1.0}.items():
        with mock.patch("tt_ext.data.batch.min_shared_fraction", return_value=threshold):
            found[name] = timings.ours(shared=SYSTEM_PROMPT)
    on, off = found.values()
    record_property("figures", found | {"on_over_off": off["step_seconds"] / on["step_seconds"]})
    assert on["class_loss"] == pytest.approx(off["class_loss"], rel=0.01)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="a CPU gets SDPA without a probe")
@pytest.mark.parametrize("backward", [True, False], ids=["student", "teacher"])
def test_the_back_ends_are_timed_as_a_compiled_model_runs_them(device, half, record_property, backward):
    spec = AttentionSpec(32, 8, 128, DTYPES[half], backward)
    choice = choose(spec, device, AttentionConfig(), compiled=True)
    record_property("choice", str(choice))
    timed = ["flex", "varlen", "sdpa"] if half == "bf16" else ["flex", "sdpa"]
    assert all(f"{kind} " in choice.reason.rpartition("(")[2] for kind in timed), choice.reason


@pytest.mark.parametrize("backend", ["varlen", "flex", "sdpa"])
def test_attention(timings, record, device, backend):
    """Last, since each back end takes a compile, and every run times them for itself."""
    if device.type == "cpu" and backend != "sdpa":
        pytest.skip("it has no backward pass on the CPU")
    try:
        record(timings.ours(f"attention.backend={backend}"))
    except NoUsableBackend as error:
        pytest.skip(str(error))

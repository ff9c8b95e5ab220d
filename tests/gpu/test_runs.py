"""Toy runs on the device."""

import pytest
import torch
from support import oracle
from support.processes import TUNE, execute
from support.runs import ALL_WEIGHTS, CONFIG, PLAIN_SGD, Output, chat, inject, weights_in
from support.stock import KD, stock_config, swaps

from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.training.preflight import memory
from tt_ext.training.replay import replay

ROWS = [chat("Name a colour", "Red, for one."), chat("Hi", "Hello", "And?", "Bye")]


@pytest.fixture
def settings(run, device, monkeypatch):
    monkeypatch.setattr(memory, "_ask", lambda *_, **__: None)  # Seconds each time; the launches keep it.
    return (f"device={device.type}", run.data(ROWS))


@pytest.mark.parametrize(
    ("setting", "tolerance"), [("dtype=fp32", 2e-3), ("dtype=fp16", 0.02), ("dtype=null compile=True", 0.1)]
)
@pytest.mark.usefixtures("with_the_kernel")
def test_a_step_matches_float64(run, toys, settings, capsys, setting, tolerance):
    extra = ("enable_activation_checkpointing=True", *setting.split())
    output = run(*settings, *PLAIN_SGD, ALL_WEIGHTS, "max_steps=1", *extra)
    oracle.assert_took_step(output, toys.student, oracle.step(toys.student, toys.teacher, ROWS), tolerance)
    assert "the Triton kernel passed" in capsys.readouterr().out
    assert output.column("incident") == [None]


@pytest.mark.parametrize("scheme", ["fp8", "int8", "nf4"])
def test_a_quantized_teacher(run, toys, settings, device, scheme):
    if scheme == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        with pytest.raises(UserError, match="Use int8"):
            run(*settings, "teacher_model.quantize=fp8")
        return
    first = run(*settings, f"teacher_model.quantize={scheme}", "max_steps=1").steps[0]
    assert first["kd_loss"] == pytest.approx(
        oracle.step(toys.student, toys.teacher, ROWS)[0]["kd_loss"], rel=0.05
    )


@pytest.mark.parametrize("trained", ["model.lora_rank=4", f"{ALL_WEIGHTS} qat.calibration_tokens=100"])
def test_a_quantized_student_trains_as_on_the_cpu(run, settings, trained):
    student = write_toy(run.root / "student", intermediate_size=64)
    rounded = (*settings, f"student={student}", "qat.scheme=q4_0", *trained.split())
    found, expected = run(*rounded), run(*rounded, "device=cpu")
    assert found.column("incident") == [None, None]
    assert found.column("loss") == pytest.approx(expected.column("loss"), rel=0.05)


def test_the_cache_and_on_policy_steps(run, settings):
    live = run(*settings)
    assert run(*settings, run.cache(*settings)).column("loss") == pytest.approx(live.column("loss"), rel=1e-3)
    assert run(*settings, "on_policy={fraction: 1, max_new_tokens: 8}").column("completions") == [2, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("fault", "cause"), [("fast_attention", "fast_attention"), ("backward_nan", "student_backward")]
)
@pytest.mark.usefixtures("with_the_kernel")
def test_the_guard_and_replay(run, settings, fault, cause):
    output = run(*settings, inject(fault, step=2))
    assert output.column("incident") == [None, cause]
    assert replay(output.folder / "incidents/step_2").cause == cause


def test_our_recipe_under_a_launcher(run, toys, device, settings):
    ranks = min(2, torch.cuda.device_count()) or 1
    overrides = toys.settings(run.root / "out", *settings, *PLAIN_SGD, ALL_WEIGHTS, "max_steps=1")
    execute([*TUNE, f"--nproc_per_node={ranks}", "tt_ext/kd_distributed", "--config", CONFIG, *overrides])
    oracle.assert_took_step(
        Output(run.root / "out"), toys.student, oracle.step(toys.student, toys.teacher, ROWS), 2e-3
    )


def test_a_quantized_teacher_on_two_ranks(run, toys, device, settings, half):
    """FSDP2 gathers the packed bytes, and must not change those that look like a NaN."""
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    quantized = (*settings, "teacher_model.quantize=int8", f"dtype={half}", "max_steps=1")
    overrides = toys.settings(
        run.root / "out", *quantized, "frozen_weights=shard"
    )  # Toys would be replicated.
    execute([*TUNE, "--nproc_per_node=2", "tt_ext/kd_distributed", "--config", CONFIG, *overrides])
    alone = run(*quantized, "batch_size=2")
    assert Output(run.root / "out").column("kd_loss") == pytest.approx(alone.column("kd_loss"), rel=5e-3)


def test_the_swaps_in_the_stock_distributed_recipe(toys, tmp_path, device):
    """It needs NCCL, so a rehearsal gives the same config to the single-device recipe."""
    recipe = ["--nproc_per_node=1", "knowledge_distillation_distributed"] if device.type == "cuda" else [KD]
    config = stock_config(tmp_path, toys, device=device.type, **swaps(toys, tmp_path, KD))
    said = execute([*TUNE, *recipe, "--config", config, "dataset.packed=True"])
    assert "Attention for torchtune.models" in said
    assert "is skipped" not in said
    assert all(x.isfinite().all() for x in weights_in(tmp_path / "out/epoch_0").values())

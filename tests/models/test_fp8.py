"""fp8_matmul: its numerics by emulation against float64, its graphs, its report, and the guard's use of it."""

import importlib
import json

import pytest
import torch
from support.building import built, built_for, built_without_data
from support.compiling import operations, recorded_graphs
from support.families import write_tiny
from support.runs import ALL_WEIGHTS
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torchtune.modules import peft
from transformers.pytorch_utils import Conv1D

from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.errors import UserError
from tt_ext.models import fp8
from tt_ext.models.interface import forward
from tt_ext.models.lora import LoRALinear, LoraSettings
from tt_ext.planner.hardware import listed_gpu
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding
from tt_ext.training import fp8 as start
from tt_ext.training.replay import replay

FP8 = ExecutionMode(fp8_matmul=True)
SHARDED = Sharding(mesh=None)


def rounded(matrix):
    """Each row scaled to e4m3's largest value and rounded to 3 bits of mantissa, in float64 arithmetic alone."""
    scales = matrix.double().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    scaled = matrix.double() / scales
    spacing = 2 ** (scaled.abs().log2().floor().clamp(min=-6) - 3)
    return (scaled / spacing).round() * spacing * scales


def converted(*layers, sharding=None):
    block, fp8_layers = nn.Sequential(*layers), fp8.Fp8Layers()
    fp8_layers.convert([block], sharding)
    return fp8_layers


def layer_of(kind):
    """A frozen layer from 32 to 48 features, and its weight as [out, in]."""
    layer = Conv1D(48, 32) if kind == "conv1d" else nn.Linear(32, 48)
    if kind == "stock lora":
        layer = peft.LoRALinear(32, 48, 4, 8.0, use_bias=True)
    if kind == "lora":
        layer = LoRALinear(layer, LoraSettings(4, 8.0))
        layer.to_empty(device="cpu")
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_()
    weight = layer.weight.T if kind == "conv1d" else layer.weight
    weight *= torch.logspace(-4, 2, 48)[:, None]  # One scale for the whole tensor would lose the small rows.
    weight[5] = 0
    return layer, weight


@pytest.mark.parametrize("sharding", [None, SHARDED], ids=["kept", "each call"])
@pytest.mark.parametrize("kind", ["linear", "conv1d", "lora", "stock lora"])
def test_a_layer_matches_float64_in_both_passes(kind, sharding):
    (layer, weight), x = layer_of(kind), torch.randn(2, 7, 32) * torch.logspace(-3, 3, 7)[:, None]
    x[0, 0] = 0
    before, layers = layer(x), converted(layer, sharding=sharding)
    with layers.following(FP8):
        found = layer(x.requires_grad_())
    adapter = 2 * layer.lora_b.weight @ layer.lora_a.weight if "lora" in kind else torch.zeros(48, 32)
    exact = x.detach().double()
    expected = rounded(exact) @ rounded(weight).T + layer.bias + exact @ adapter.double().T
    size = exact.abs() @ (weight.abs() + adapter.abs()).double().T + layer.bias.abs()
    assert ((found - expected).abs() / size).max() < 1e-5
    assert 1e-3 < (found - before).norm() / before.norm() < 0.06

    upstream = torch.randn_like(found)
    gradient = torch.autograd.grad(found, x, upstream)[0]
    torch.testing.assert_close(gradient, upstream @ (weight + adapter), rtol=1e-4, atol=1e-3)
    assert (layer.fp8.codes is None) == (sharding is SHARDED)
    assert torch.equal(layer(x), before)
    assert not any("fp8" in name for name in layer.state_dict())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_rounding_does_not_hide_a_bad_value_from_the_guard(bad):
    layer, x = layer_of("linear")[0], torch.randn(3, 32)
    x[1, 4] = bad
    with converted(layer).following(FP8):
        assert layer(x).isfinite().all(1).tolist() == [True, False, True]
        assert layer(x[:0]).shape == (0, 48)


def test_other_sizes_and_trained_weights_stay_as_they_are():
    layers = [nn.Linear(*size).requires_grad_(False) for size in ((32, 24), (24, 32), (32, 16))]
    converted(*layers, trained := nn.Linear(16, 16))
    assert [hasattr(layer, "fp8") for layer in (*layers, trained)] == [False, False, True, False]


def test_torch_accepts_the_kernels_operands_on_a_gpu():
    """The meta kernel checks the layouts, sizes and scales that CUDA needs."""
    operands = *fp8.quantize_rows(torch.randn(77, 32)), *fp8.quantize_rows(torch.randn(32, 48).T)
    with FakeTensorMode():
        fakes = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda") for x in operands]
        out = fp8.scaled_matmul(*fakes)
    assert (out.shape, out.dtype) == ((77, 48), torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setting", "roundings"),
    [("torchtune", "model.quantize=int8", 14), ("phi3", "model.quantize=null", 4)],
)
def test_dequantizing_and_rounding_are_inside_the_layers_one_graph(
    toys, tmp_path, family, setting, roundings
):
    """Each of a layer's projections rounds its input. It rounds its weight only if it keeps no copy."""
    student = toys.student if family == "torchtune" else write_tiny(tmp_path / "student", family, 0)
    settings = (
        f"student={student}",
        "teacher=null",
        "kd_ratio=0",
        "compile=True",
        "fp8_matmul=both",
        setting,
    )
    batch = Batch.of([document(range(n, 3 * n), [True] * 2 * n) for n in (9, 20)], torch.device("cpu"))
    with recorded_graphs() as graphs:
        model = built_without_data(toys, tmp_path, *settings).student
        with model.evaluating():
            found = forward(model, batch, ExecutionMode(compile=True, fp8_matmul=True)).hidden
            torch.testing.assert_close(found, forward(model, batch, FP8).hidden, rtol=0, atol=0.05)
            assert 1 <= len(graphs) <= 2
            for names in map(operations, graphs):
                assert (names.count("packed_sdpa"), names.count("choose_scale_float8")) == (1, roundings)
            if family == "torchtune":
                forward(model, batch, ExecutionMode(compile=True))
                assert len(graphs) == 2
                assert operations(graphs[1]).count("mul_") == 7  # each weight, by its blocks' scales


def test_a_run_reports_its_kl_and_trains_close_to_one_without_fp8(run, capsys):
    plain, teacher, both = (
        run(f"fp8_matmul={value}", "max_steps=1") for value in ("null", "teacher", "both")
    )
    reports = [json.loads((one.folder / "run.json").read_text())["fp8"] for one in (plain, teacher, both)]
    assert (reports[0], "student" in reports[1], reports[1]["teacher"]) == (
        None,
        False,
        reports[2]["teacher"],
    )
    log = capsys.readouterr().out
    assert "emulated on the CPU" in log
    for role in ("teacher", "student"):
        assert 0 < reports[2][role]["kl"] < 0.1
        assert f"{role}'s weights: KL from fp32 {reports[2][role]['kl']:.2g}," in log
    steps = [one.steps[0] for one in (plain, teacher, both)]
    assert steps[0]["class_loss"] == steps[1]["class_loss"] != steps[2]["class_loss"]
    assert steps[0]["kd_loss"] != steps[1]["kd_loss"]
    assert steps[2]["grad_norm"] == pytest.approx(steps[0]["grad_norm"], rel=0.1)


def test_the_guard_switches_a_faulty_fp8_off_and_replay_finds_it(run, monkeypatch):
    healthy = fp8.emulated_matmul

    def start_then_break(built_run):
        started = start.start_fp8(built_run)
        monkeypatch.setattr(fp8, "emulated_matmul", lambda *operands: healthy(*operands) * torch.nan)
        return started

    monkeypatch.setattr(importlib.import_module("tt_ext.training.distill"), "start_fp8", start_then_break)
    output = run("fp8_matmul=teacher", "max_steps=3", "guard.switch_off_after=2")
    assert output.column("incident") == ["fp8_matmul", "fp8_matmul", None]
    assert output.column("loss") == pytest.approx(run("max_steps=3").column("loss"), rel=1e-4)
    assert replay(output.folder / "incidents/step_1").components == ["fp8_matmul"]


@pytest.mark.parametrize(
    ("failure", "settings", "message"),
    [
        ("no kernel image", ["fp8_matmul=teacher"], "failed the probe (no kernel image)"),
        (None, ["fp8_matmul=both", "teacher=null", "kd_ratio=0", ALL_WEIGHTS], "no layer can use it"),
    ],
)
def test_falling_back_is_announced(toys, tmp_path, monkeypatch, capsys, failure, settings, message):
    monkeypatch.setattr(start, "kernel_failure", lambda _: failure)
    started = start.start_fp8(built(toys, tmp_path, *settings))
    assert not started.mode.fp8_matmul
    assert message in started.fp8_report["reason"]
    assert message in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("gpu", "dtype", "message"), [("a100", "bf16", "capability 8.9"), ("h100", "fp32", "Set dtype=bf16")]
)
def test_a_gpu_that_cannot_do_it_is_refused(toys, tmp_path, gpu, dtype, message):
    with pytest.raises(UserError, match=message):
        built_for(listed_gpu(gpu), toys, "fp8_matmul=teacher", f"dtype={dtype}")

"""The calibrated start, and the scales that are trained after it."""

import pytest
import torch
from support.families import write_tiny
from support.runs import ALL_WEIGHTS, assert_same_weights, inject

from tt_ext.compression.calibration import fit
from tt_ext.compression.formats import Q4_0, W4A16
from tt_ext.errors import UserError
from tt_ext.training.replay import replay

CALIBRATED = (ALL_WEIGHTS, "qat.scheme=q4_0", "qat.calibration_tokens=1000")


@pytest.mark.parametrize("format", [Q4_0(), W4A16(32)], ids=lambda format: format.name)
def test_the_codes_are_those_of_gptq_in_float64(format):
    inputs, weight = (
        torch.randn(200, 64) @ torch.randn(64, 64) * torch.logspace(-1, 1, 64),
        torch.randn(16, 64),
    )
    hessian = inputs.T @ inputs
    codes, scales = fit(weight, hessian, format)
    steps, left = scales.repeat_interleave(32, dim=1).double(), weight.double()
    inverse = (hessian + 0.1 * hessian.diag().diag()).double().inverse()
    for i in hessian.diag().argsort(
        descending=True
    ):  # Optimal Brain Surgeon's update, as the paper derives it
        code = (left[:, i] / steps[:, i]).round().clamp(-8, 7)
        assert torch.equal(codes[:, i].double(), code)
        left = left - torch.outer(left[:, i] - code * steps[:, i], inverse[i] / inverse[i, i])
        inverse = inverse - torch.outer(inverse[:, i], inverse[i] / inverse[i, i])
    errors = [(inputs @ (weight - x).T).norm() for x in (codes * steps.float(), format.rounded(weight))]
    assert errors[0] < 0.7 * errors[1]


@pytest.mark.parametrize(
    "hessian",
    [
        torch.zeros(32, 32),
        torch.ones(32, 32),
        torch.full((32, 32), torch.inf),
        (torch.arange(32.0) % 2).diag(),
    ],
)
def test_inputs_and_weights_that_are_always_zero_do_no_harm(hessian):
    weight = torch.randn(3, 32) * torch.tensor([[0], [1], [1]])
    codes, scales = fit(weight, hessian, Q4_0())
    assert (codes * scales - weight).norm() < 0.25 * weight.norm()


@pytest.mark.parametrize("settings", [("qat.scheme=q4_0",), ("qat.scheme=w4a16", "dtype=bf16")], ids=str)
def test_it_lowers_the_kl_before_any_training(run, toys, settings):
    own = (f"teacher={toys.student}", "kd_ratio=1", "val_data=0.2", "optimizer.lr=1e-9", "max_steps=1")
    output = run(*CALIBRATED, *own, *settings, "enable_activation_checkpointing=True")
    plain, calibrated = (line["val_kd_loss"] for line in output.validations)
    assert calibrated < 0.8 * plain


@pytest.mark.slow
def test_a_resume_a_rollback_and_a_replay_keep_the_calibration(run, capsys):
    whole = run(*CALIBRATED, "max_steps=3")
    first = run(*CALIBRATED, inject("one_off", step=2), into="run")
    assert replay(first.folder / "incidents/step_2").trials[0].metrics.loss == pytest.approx(
        whole.steps[1]["loss"]
    )
    run(*CALIBRATED, into="resumed")
    capsys.readouterr()
    assert_same_weights(run(*CALIBRATED, "max_steps=3", "resume_from_checkpoint=True", into="resumed"), whole)
    assert "Calibrated" not in capsys.readouterr().out
    assert 0 in run(*CALIBRATED, inject("divergence", step=2), "max_steps=8").column("rolled_back_to")
    assert capsys.readouterr().out.count("Calibrated") == 2


@pytest.mark.parametrize("setting", ["model.lora_rank=4", "qat.scheme=nvfp4", "phi3"])
def test_it_is_refused_where_it_cannot_work(run, setting):
    if setting == "phi3":  # Only llama.cpp's converter writes it.
        setting = f"student={write_tiny(run.root / setting, setting, intermediate_size=64)}"
    with pytest.raises(UserError, match=r"qat\.calibration_tokens=0"):
        run(*CALIBRATED, setting)

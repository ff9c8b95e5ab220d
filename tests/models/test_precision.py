"""bf16 runs keep fp32 master weights."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import oracle
from support.building import built
from support.runs import (
    ALL_WEIGHTS,
    PLAIN_SGD,
    Output,
    chat,
    demo_chats,
    edit_weights,
    inject,
    weights_in,
)
from support.stock import stock_config

from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.guard.toys import write_toy
from tt_ext.models.interface import CausalLM, forward
from tt_ext.training import distill
from tt_ext.training.replay import replay

LORA = "model.lora_rank=16"


@pytest.mark.parametrize("trained", [LORA, ALL_WEIGHTS])
def test_bf16_gains_what_fp32_does_at_a_small_rate(run, toys, tmp_path, trained):
    """Both students are scored in float64, from a checkpoint that is stored in bf16 as real ones are."""
    student, rows = (
        shutil.copytree(toys.student, tmp_path / "student"),
        [chat("Name a colour", "Red, for one.")],
    )
    edit_weights(student, lambda weights: weights.update({k: x.bfloat16() for k, x in weights.items()}))

    def loss(folder):
        return oracle.step(folder, toys.teacher, rows)[0]["loss"]

    settings = (f"student={student}", run.data(rows), trained, "optimizer.lr=2e-5", "max_steps=60")
    gains = {
        dtype: loss(student) - loss(run(*settings, f"dtype={dtype}", "export_dtype=fp32").folder / "final")
        for dtype in ("fp32", "bf16")
    }
    assert gains["fp32"] > 0.01
    assert gains["bf16"] > 0.95 * gains["fp32"]


@pytest.mark.parametrize("trained", [LORA, ALL_WEIGHTS])
def test_only_trained_tensors_are_fp32_and_compute_is_bf16(toys, tmp_path, trained):
    run = built(toys, tmp_path, "dtype=bf16", trained)
    outputs = set()
    for module in run.student.module.layers.modules():
        module.register_forward_hook(lambda _module, _args, output: outputs.add(output[0].dtype))
    batch = Batch.of([document(list(range(9)), [True] * 9)], torch.device("cpu"))
    logits = forward(run.student, batch, run.mode).logits()
    logits.sum().backward()
    assert outputs | {logits.dtype} == {torch.bfloat16}
    for model in run.models.values():
        for p in model.module.parameters():
            assert (p.dtype, p.grad is not None and p.grad.dtype) == (
                (torch.float32, torch.float32) if p.requires_grad else (torch.bfloat16, False)
            )


def test_a_bf16_step_is_near_that_of_float64(run, toys):
    rows = demo_chats(4)
    settings = ("dtype=bf16", "export_dtype=fp32", "dataset.packed=False", "gradient_accumulation_steps=4")
    output = run(*PLAIN_SGD, ALL_WEIGHTS, run.data(rows), "max_steps=1", *settings)
    oracle.assert_took_step(output, toys.student, oracle.step(toys.student, toys.teacher, rows), 0.03)


@pytest.mark.parametrize("option", ["model.use_dora=True", "model.quantize_base=True"])
def test_stock_builders_train_in_bf16(toys, tmp_path, option):
    if "quantize" in option:
        wide = write_toy(tmp_path / "wide", hidden_size=256, intermediate_size=256, head_dim=128)
        toys = type(toys)(wide, toys.teacher)
    losses = {}
    for dtype in ("fp32", "bf16"):
        config = stock_config(tmp_path / dtype, toys, rows=[chat("Hi", "Hello there")], epochs=3)
        distill(config, [f"dtype={dtype}", option])
        losses[dtype] = Output(tmp_path / dtype / "out").column("loss")
    gains = {dtype: values[0] - values[-1] for dtype, values in losses.items()}
    assert gains["bf16"] == pytest.approx(gains["fp32"], rel=0.15)
    for folder, dtype in (("final", torch.bfloat16), ("adapter", torch.float32)):
        assert {x.dtype for x in weights_in(tmp_path / "bf16/out" / folder).values()} == {dtype}


@pytest.mark.slow
def test_a_checkpoint_and_an_incident_in_bf16_load_into_master_weights(run, monkeypatch):
    """Runs of earlier releases trained, and so stored, bf16 tensors."""
    build = CausalLM.__init__

    def without_master_weights(model, *args, **kwargs):
        build(model, *args, **kwargs)
        for parameter in model.trainable().values():
            parameter.data = parameter.data.bfloat16()

    def stored(step):
        folder = output.folder / f"checkpoints/step_{step}"
        entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        return {x.properties.dtype for name, x in entries.items() if not name.endswith(".step")}

    settings = ("dtype=bf16", "optimizer.lr=0.01", inject("student_nan", step=2))
    with monkeypatch.context() as patch:
        patch.setattr(CausalLM, "__init__", without_master_weights)
        output = run(*settings, "max_steps=3", into="old")
    incident = output.folder / "incidents/step_2"
    assert stored(3) == {torch.bfloat16}
    assert {x.dtype for x in load_file(next(incident.glob("weights-*"))).values()} == {torch.bfloat16}
    assert replay(incident).cause == "student_forward"

    resumed = run(*settings, "max_steps=5", "resume_from_checkpoint=True", into="old")
    assert stored(5) == {torch.float32}
    assert resumed.column("loss")[3:] == pytest.approx(
        run(*settings, "max_steps=5").column("loss")[3:], rel=2e-3
    )

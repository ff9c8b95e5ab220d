"""What `CausalLM` does in the same way on torchtune's modules and on transformers'."""

import dataclasses

import pytest
import torch
from support.families import write_tiny
from support.models import BACKBONES, CPU, build, logits_of, one_rank_sharding
from support.runs import assert_same_weights, edit_json, inject, weights_in
from support.stock import stock_config

from tt_ext.cli import main
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.models import converters, interface
from tt_ext.models.build import FORCE_TRANSFORMERS, backbone_of_tensors, build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime import files
from tt_ext.training.replay import replay

TRAINED = {"full": {}, "lora": {"lora_rank": 4}, "qlora": {"lora_rank": 4, "quantize": "nf4"}}


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("trained", TRAINED)
def test_fsdp_casts_unless_a_parameter_must_stay_fp32(toys, backbone, trained):
    def step(sharding):
        model = build(toys.student, backbone, torch.bfloat16, **TRAINED[trained])
        model.load(LoadOptions(CPU, sharding=sharding))
        parameters, logits = model.trainable(), logits_of(model)
        logits.float().square().sum().backward()
        gradients = {name: p.grad.full_tensor() if sharding else p.grad for name, p in parameters.items()}
        return model, logits, gradients

    alone, *expected = step(None)
    with one_rank_sharding() as sharding:
        _, *found = step(sharding)
    assert torch.equal(found[0], expected[0])
    # Where FSDP casts a tied weight, it adds the head's gradient and the embeddings' in bf16.
    torch.testing.assert_close(found[1], expected[1], rtol=2**-7 if trained == "full" else 0, atol=0)
    is_cast = trained == "full" or (trained, backbone) == ("lora", "torchtune")
    assert alone.root.fsdp_dtype() == (torch.bfloat16 if is_cast else None)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_further_converter_applies_to_either_backbone(toys, backbone, monkeypatch):
    class ConstantOutput(converters.Converter):
        def on_prepare(self, options):
            self.backbone.blocks()[-1].register_forward_hook(lambda _block, _args, hidden: 0 * hidden + 1)

    monkeypatch.setattr(interface, "CONVERTERS", (*converters.CONVERTERS, ConstantOutput))
    model = build(toys.student, backbone)
    model.load(LoadOptions(CPU))
    assert len(logits_of(model).unique(dim=0)) == 1


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("trained", ["full", "lora"])
def test_the_names_of_the_trained_tensors_tell_the_backbone(toys, backbone, trained):
    assert backbone_of_tensors(build(toys.student, backbone, **TRAINED[trained]).trainable()) == backbone


def test_a_recorded_backbone_that_cannot_run_the_model_is_refused(toys, tmp_path):
    with pytest.raises(UserError, match=r"trained on torchtune modules.*model_type = 'gpt2'"):
        build(write_tiny(tmp_path / "gpt2", "gpt2"), "torchtune")
    builder = model_config(load_config(stock_config(tmp_path, toys), []))
    with pytest.raises(UserError, match=r"trained on transformers modules.*builds torchtune's"):
        build_model(dataclasses.replace(builder, backbone="transformers"), torch.float32)
    with pytest.raises(UserError, match="Upgrade tt_ext"):
        build(toys.student, "megatron")


@pytest.mark.parametrize("is_recorded", [True, False], ids=["recorded", "told by names"])
def test_a_run_keeps_its_backbone_when_the_rules_would_choose_the_other(run, monkeypatch, is_recorded):
    settings = (inject("student_nan", step=2), "teacher=null", "kd_ratio=0")
    with monkeypatch.context() as patch:
        patch.setenv(FORCE_TRANSFORMERS, "1")
        straight, folder = run(*settings, "max_steps=3"), run(*settings, "max_steps=2", into="stopped").folder
    if not is_recorded:
        checkpoint = folder / "checkpoints/step_2"
        edit_json(checkpoint / "state.json", lambda state: state["run"].pop("backbone"))
        checksum = files.checksum(checkpoint / "state.json")
        edit_json(checkpoint / "checksums.json", lambda sums: sums.update({"state.json": checksum}))
        edit_json(folder / "incidents/step_2/incident.json", lambda record: record.pop("backbone"))

    assert replay(folder / "incidents/step_2").cause == "student_forward"
    main(["export", str(folder), "--to", str(run.root / "exported")])
    torch.testing.assert_close(
        weights_in(run.root / "exported"), weights_in(folder / "final"), rtol=0, atol=0
    )
    assert_same_weights(
        run(*settings, "max_steps=3", "resume_from_checkpoint=True", into="stopped"), straight
    )

"""Training through the rounding. The oracle is transformers in float64, with the tensors that the file stores."""

import json
import shutil
import threading

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.families import write_tiny
from support.models import BACKBONES, CPU, TOKENS, logits_of
from support.runs import ALL_WEIGHTS, CONFIG, assert_same_weights, inject

from tt_ext.answers.evaluate import evaluate
from tt_ext.compression.formats import GAIN_UNIT, Quantized
from tt_ext.compression.qat import QuantizationAware, build_student
from tt_ext.compression.schemes import layout_of, stored_tensors
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.loading import load_config
from tt_ext.config.schema import QatConfig
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.models import loading
from tt_ext.models.interface import LoadOptions
from tt_ext.training.replay import replay

Q4_0, RESUME = "qat.scheme=q4_0", "resume_from_checkpoint=True"
TRAINED = {"full": (ALL_WEIGHTS,), "lora": ()}


def student(folder, backbone, scheme, dtype=torch.float32, token_ids=(), calibration_tokens=0, **arguments):
    """With its trained tensors moved, as after some steps."""
    block = {"_component_": "tt_ext.models.from_pretrained", "source": str(folder), **arguments}
    config = ModelConfig(
        role="student",
        key="model",
        component=block,
        backbone=backbone,
        qat=QatConfig(scheme=scheme, calibration_tokens=calibration_tokens),
    )
    model = build_student(config, dtype)
    model.load(LoadOptions(CPU, train_token_ids=token_ids))
    for name, parameter in model.trainable().items():
        parameter.data += (0.001 if ".weight_" in name else 0.01) * torch.randn(parameter.shape)
    return model


def as_stored(model):
    tensors = stored_tensors(model.backbone, layout_of(model.backbone, model.config.qat.scheme), CPU)
    return {name: x.dequantize() if isinstance(x, Quantized) else x.float().clone() for name, x in tensors}


def oracle_of(folder, model):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    assert not oracle.load_state_dict(as_stored(model), strict=False).unexpected_keys
    return oracle


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("scheme", ["q4_0", "q8_0", "w4a16", "nvfp4"])
@pytest.mark.parametrize("trained", ["full", "lora", "lora_head"])
def test_logits_and_gradients_are_those_at_the_stored_weights(toys, backbone, scheme, trained):
    folder = toys.teacher if trained == "lora_head" else toys.student
    lora = {"lora_rank": 4, "apply_lora_to_output": trained == "lora_head", "token_ids": [6, 9]}
    model = student(folder, backbone, scheme, **({} if trained == "full" else lora))
    oracle, before = oracle_of(folder, model), {n: p.clone() for n, p in model.module.named_parameters()}
    expected = oracle(torch.tensor([TOKENS[:-1]])).logits[0]
    expected.square().mean().backward()
    with model.running():
        logits = logits_of(model)
        logits.square().mean().backward()
    torch.testing.assert_close(logits, expected.float(), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(dict(model.module.named_parameters()), before, atol=0, rtol=0)

    def gradient_of(name):
        return oracle.get_parameter(model.backbone.checkpoint.final_name(name)).grad.float()

    for name, parameter in model.trainable().items():
        layer, _, factor = name.removesuffix(".weight").rpartition(".")
        if factor in ("lora_a", "lora_b"):
            adapted = model.module.get_submodule(layer)
            merged = adapted.scaling * gradient_of(f"{layer}.weight")
            wanted = (
                adapted.lora_b.weight.T @ merged if factor == "lora_a" else merged @ adapted.lora_a.weight.T
            )
        elif factor == "delta":
            wanted = gradient_of(f"{model.backbone.embedding_name}.weight")[[6, 9]].T
        else:
            wanted = gradient_of(name)
        assert (parameter.grad - wanted).norm() <= 1e-4 * wanted.norm(), name


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("scheme", "rank"), [("q4_0", None), ("q4_0", 4), ("w4a16", None), ("nvfp4", 4)])
def test_the_forward_pass_has_the_stored_values_bit_for_bit(
    tmp_path, backbone, dtype, scheme, rank, monkeypatch
):
    monkeypatch.setattr("tt_ext.compression.qat.CPU_VALUES", 5 * 32)
    folder = write_toy(tmp_path / "toy", intermediate_size=64)
    transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    model = student(folder, backbone, scheme, dtype, token_ids=[6, 9], lora_rank=rank)
    stored, final_name = as_stored(model), model.backbone.checkpoint.final_name
    with model.running():
        found = {final_name(name): p.to(dtype, copy=True) for name, p in model.module.named_parameters()}
    for name, tensor in stored.items():
        assert torch.equal(found[name], tensor.to(dtype)), name


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("scheme", ["q4_0", "w4a16"])
def test_trained_scales_are_stored_and_get_the_gradient_of_their_block(toys, backbone, scheme):
    model = student(toys.student, backbone, scheme, calibration_tokens=1)
    oracle, stored = oracle_of(toys.student, model), as_stored(model)
    oracle(torch.tensor([TOKENS[:-1]])).logits.square().mean().backward()
    with model.running():
        logits_of(model).square().mean().backward()
        model.finish_gradients()
        rounded = {name: p.clone() for name, p in model.trainable().items()}
    gains = {name.removesuffix("_gain"): p for name, p in model.trainable().items() if name.endswith("_gain")}
    assert len(gains) == 7 * len(model.blocks())
    for name, gain in gains.items():
        final = model.backbone.checkpoint.final_name(name)
        assert torch.equal(rounded[name], stored[final])
        wanted = GAIN_UNIT * (oracle.get_parameter(final).grad * stored[final]).unflatten(1, (-1, 32)).sum(-1)
        assert (gain.grad - wanted).norm() <= 1e-4 * wanted.norm()


def test_a_pass_on_unrounded_weights_is_an_error(toys):
    with pytest.raises(RuntimeError, match="only inside"):
        logits_of(student(toys.student, "torchtune", "q4_0"))


def test_a_stuck_step_gives_its_real_weights_to_the_emergency_save(toys):
    model = student(toys.student, "torchtune", "q4_0")
    real = {name: p.clone() for name, p in model.trainable().items()}
    with model.running():
        (watcher := threading.Thread(target=model.abandon_pass)).start()
        watcher.join()
        torch.testing.assert_close(model.trainable(), real, atol=0, rtol=0)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.slow
def test_a_student_learns_from_its_own_checkpoint_and_is_evaluated_as_validated(run, toys, trained, capsys):
    settings = (
        Q4_0,
        *TRAINED[trained],
        f"teacher={toys.student}",
        "kd_ratio=1",
        "val_data=0.1",
        "max_steps=12",
    )
    output = run(*settings, "optimizer.lr=2e-4", "save_adapter_weights_only=True", into="run")
    first, last = (line["val_kd_loss"] for line in output.validations)
    assert 0 < last < first
    assert "nothing to teach" not in "".join(capsys.readouterr())
    if trained == "lora":  # With nothing else left, the adapter must be merged and rounded again.
        shutil.rmtree(output.folder / "checkpoints")
    evaluate(load_config(CONFIG, toys.settings(output.folder, *settings)))
    scores = json.loads((output.folder / "evaluation.json").read_text())["scores"]
    assert scores["before"]["kl"] == pytest.approx(first, rel=1e-3)
    assert scores["after"]["kl"] == pytest.approx(last, rel=1e-3)


@pytest.mark.parametrize("trained", TRAINED)
def test_a_step_and_its_samples_are_those_of_the_quantized_model(run, toys, trained, monkeypatch):
    rounded = shutil.copytree(toys.student, run.root / "rounded")
    model = student(toys.student, "torchtune", "q4_0")
    model.reset(0)
    save_file(as_stored(model), rounded / "model.safetensors", metadata={"format": "pt"})
    settings = (*TRAINED[trained], "on_policy={fraction: 1, max_new_tokens: 8}", "max_steps=1")
    settings += ("gradient_accumulation_steps=3", "guard.enabled=False")
    expected = run(*settings, f"student={rounded}").steps[0]
    roundings, round_once = [], QuantizationAware._round
    monkeypatch.setattr(QuantizationAware, "_round", lambda self: roundings.append(round_once(self)))
    monkeypatch.setattr("tt_ext.training.best_checkpoint.BestCheckpoint.choose", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # What scores the last weights would round them too.
        run(*settings, Q4_0, into="qat")
    found = json.loads((run.root / "qat/metrics.jsonl").read_text().splitlines()[0])
    assert found["kd_loss"] == pytest.approx(expected["kd_loss"], rel=1e-5)
    assert len(roundings) == 2  # to sample, and for all three micro-batches


@pytest.mark.slow
@pytest.mark.parametrize("trained", TRAINED)
def test_a_resume_is_exact_and_keeps_the_scheme(run, trained):
    settings = (*TRAINED[trained], "dtype=bf16")
    run(*settings, Q4_0, into="run")
    for changed in ("qat.scheme=q8_0", "qat.scheme=null"):
        with pytest.raises(UserError, match=r"qat has changed: it was qat\.scheme=q4_0"):
            run(*settings, changed, RESUME, "max_steps=4", into="run")
    resumed, whole = run(*settings, RESUME, "max_steps=4", into="run"), run(*settings, Q4_0, "max_steps=4")
    assert resumed.column("loss") == whole.column("loss")
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("trained", TRAINED)
@pytest.mark.slow
def test_the_guard_retries_rolls_back_and_replays_on_rounded_weights(run, trained):
    settings = (Q4_0, *TRAINED[trained], "max_steps=3")
    plain, retried = run(*settings), run(*settings, inject("fast_attention", step=2))
    assert retried.column("incident") == [None, "fast_attention", None]
    assert retried.column("loss") == pytest.approx(plain.column("loss"), rel=1e-4)
    diagnosis = replay(retried.folder / "incidents/step_2")
    assert diagnosis.cause == "fast_attention"
    assert any(
        trial.metrics.loss == pytest.approx(plain.steps[1]["loss"], rel=1e-5) for trial in diagnosis.trials
    )
    diverged = run(*settings, inject("divergence", step=2), "max_steps=8")
    assert 0 in diverged.column("rolled_back_to")
    assert diverged.column("skipped")[-1] is False


def test_running_out_of_memory_saves_the_real_weights(run, monkeypatch):
    monkeypatch.setattr("tt_ext.training.preflight.memory._ask", lambda *_, **__: None)
    settings = (Q4_0, ALL_WEIGHTS, "max_steps=3")
    with pytest.raises(UserError, match="ran out of memory"):
        run(*settings, inject("out_of_memory", step=2), into="run")
    assert run(*settings, RESUME, into="run").column("loss") == run(*settings).column("loss")


@pytest.mark.soak
def test_compiled_layers_see_each_step_s_rounding(run, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")
    settings = (Q4_0, "enable_activation_checkpointing=True", "optimizer.lr=0.01")
    assert run(*settings, "compile=True").column("loss") == pytest.approx(
        run(*settings).column("loss"), rel=1e-4
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.quantize=nf4", "QLoRA"),
        ("model.use_dora=True", "DoRA"),
        ("model.lora_dropout=0.1", "dropout"),
        ("fp8_matmul=both", "fp8_matmul=teacher"),
        ("qat.group_size=32", "only for"),
        ("qat={scheme: w4a16, group_size: 64}", "Set qat.group_size=32"),
        ("narrow", "rows of 48 values"),
        ("gpt2", "Conv1D"),
        ("qwen3_moe", "fused experts"),
    ],
)
def test_what_cannot_be_held_is_refused_before_any_weight_loads(run, setting, message, monkeypatch):
    if "=" not in setting:
        folder = run.root / setting
        setting = f"student={write_toy(folder) if setting == 'narrow' else write_tiny(folder, setting)}"
    monkeypatch.setattr(loading, "load_weights", lambda *_: pytest.fail("weights were loaded"))
    with pytest.raises(UserError, match=message):
        run(Q4_0, setting)

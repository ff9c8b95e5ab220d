"""transformers' own modules as student and teacher, through the real recipe."""

import functools
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from support import hf_oracle
from support.building import built
from support.families import FAMILIES, write_tiny
from support.hf_oracle import ROWS
from support.runs import (
    ALL_WEIGHTS,
    PLAIN_SGD,
    Runner,
    Toys,
    assert_same_weights,
    chat,
    edit_json,
    edit_weights,
    inject,
    weights_in,
)

from tt_ext.errors import UserError
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import local_generator
from tt_ext.models.hf import recurrent
from tt_ext.models.hf.architecture import check_ranks_train_same_weights
from tt_ext.models.hf.backbone import lora_targets
from tt_ext.training.replay import replay

ONE_STEP = (*PLAIN_SGD, ALL_WEIGHTS, "max_steps=1")
HYBRIDS = ("qwen3_5", "lfm2")
UNPACKED = "bloom"  # Its attention takes ALiBi, and is its own.
STRONG_ROUTER_LOSS = {"qwen3_moe": {"router_aux_loss_coef": 0.5}, "jamba": {"router_aux_loss_coef": 0.5}}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def write(family):
        folder, fields = tmp_path_factory.mktemp(family), STRONG_ROUTER_LOSS.get(family, {})
        return Toys(*(write_tiny(folder / str(seed), family, seed, **fields) for seed in (0, 1)))

    return write


def train(toys, folder, *overrides, rows=ROWS, **options):
    run = Runner(toys, folder)
    return run(run.data(rows), *overrides, **options)


@pytest.mark.parametrize("family", [*FAMILIES, "jamba", UNPACKED])
def test_loss_and_gradient_are_those_of_transformers(pair, tmp_path, capsys, family):
    toys = pair(family)
    output = train(toys, tmp_path, *ONE_STEP)
    assert ("runs its documents unpacked" in capsys.readouterr().out) == (family == UNPACKED)
    hf_oracle.assert_took_step(output, toys.student, toys.teacher)
    assert weights_in(output.folder / "final").keys() == weights_in(toys.student).keys()


@pytest.mark.soak
@pytest.mark.parametrize("family", ["gemma4", "qwen3_moe", "lfm2"])
def test_checkpointing_and_compile_keep_the_gradient(pair, tmp_path, monkeypatch, family):
    monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")
    toys = pair(family)
    settings = ("enable_activation_offloading=True", f"compile={family == 'qwen3_moe'}")
    hf_oracle.assert_took_step(train(toys, tmp_path, *ONE_STEP, *settings), toys.student, toys.teacher)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        # The window is longer than the probe's documents, and this family passes it only through its mask.
        (
            "qwen2_moe",
            {"use_sliding_window": True, "sliding_window": 40, "layer_types": ["sliding_attention"] * 4},
        ),
        (
            "llama",
            {
                "max_position_embeddings": 40,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
            },
        ),
        (
            "phi3",
            {
                "original_max_position_embeddings": 40,
                "rope_parameters": {
                    "rope_type": "longrope",
                    "rope_theta": 100.0,
                    "short_factor": [1.0] * 4,
                    "long_factor": [4.0] * 4,
                },
            },
        ),
    ],
    ids=["window", "dynamic_rope", "longrope"],
)
def test_what_shows_only_in_long_documents_is_exact(toys, tmp_path, family, fields):
    student = write_tiny(tmp_path / "student", family, **fields)
    rows = [ROWS[2], ROWS[0], ROWS[1]]  # Ascending, since transformers' dynamic RoPE remembers the longest.
    output = train(Toys(student, toys.teacher), tmp_path, *ONE_STEP, rows=rows)
    hf_oracle.assert_took_step(output, student, toys.teacher, [rows])


@pytest.mark.parametrize(("family", "dtype"), [("gpt_oss", "bf16"), ("gpt2", "fp16"), ("lfm2", "bf16")])
def test_half_precision_keeps_master_weights_and_the_probes_verdict(pair, tmp_path, capsys, family, dtype):
    toys = pair(family)
    output = train(toys, tmp_path, *ONE_STEP, f"dtype={dtype}", "export_dtype=fp32")
    assert "runs its documents unpacked" not in capsys.readouterr().out
    hf_oracle.assert_took_step(output, toys.student, toys.teacher, tolerance=0.2 if dtype == "bf16" else 0.05)


def test_a_leak_far_below_rounding_is_still_found(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(recurrent, "find_recurrent_layers", lambda _blocks: [])  # as for a new kind of layer
    toys = pair("lfm2")
    student = shutil.copytree(toys.student, tmp_path / "student")
    edit_weights(
        student, lambda weights: [x.mul_(1e-9) for name, x in weights.items() if "conv.conv" in name]
    )
    assert not built(Toys(student, toys.teacher), tmp_path).student.spec.can_pack


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "adapted"),
    [
        ("gpt2", (), "transformer.h.0.attn.c_attn"),
        ("phi3", ("model.use_dora=True",), "model.layers.0.self_attn.qkv_proj"),
        ("gemma3", (), "model.language_model.layers.0.self_attn.q_proj"),
        ("qwen2_moe", (), "model.layers.0.mlp.shared_expert.gate_proj"),
        ("qwen3_5", (), "model.layers.0.linear_attn.in_proj_qkv"),
    ],
)
def test_peft_loads_the_adapter_and_it_equals_the_merged_model(pair, tmp_path, family, settings, adapted):
    toys = pair(family)
    settings = (*PLAIN_SGD, "model.train_tokens=[2]", *settings)
    output = train(toys, tmp_path, *settings)
    adapter = output.folder / "adapter"
    assert weights_in(adapter)[f"base_model.model.{adapted}.lora_B.weight"].any()
    with torch.no_grad():
        merged = hf_oracle.logits(hf_oracle.load(output.folder / "final"), toys.student)
        with_peft = hf_oracle.logits(
            peft.PeftModel.from_pretrained(hf_oracle.load(toys.student), adapter), toys.student
        )
    torch.testing.assert_close(with_peft, merged, rtol=0, atol=1e-4)
    # As the student's start it computes what the live model did, and as the teacher what the merged one does.
    again = train(Toys(adapter, output.folder / "final"), tmp_path, "max_steps=1", into="again")
    assert again.column("kd_loss") == pytest.approx([0], abs=1e-6)


@pytest.mark.slow
def test_an_adapter_that_was_made_on_the_multimodal_class_loads(pair, tmp_path):
    base = pair("qwen3_5").student
    settings = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(base), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "merged"))
    output = train(Toys(tmp_path / "merged", tmp_path / "adapter"), tmp_path, "max_steps=1")
    assert output.column("kd_loss") == pytest.approx([0], abs=1e-6)
    assert (
        train(Toys(base, tmp_path / "adapter"), tmp_path, "max_steps=1", into="b").column("kd_loss")[0] > 1e-4
    )


def test_a_multimodal_export_loads_in_the_dtype_that_was_asked_for(pair, tmp_path):
    student = shutil.copytree(pair("qwen3_5").student, tmp_path / "student")
    edit_json(student / "config.json", lambda config: config["text_config"].update(dtype="bfloat16"))
    output = train(Toys(student, pair("gemma2").teacher), tmp_path, "max_steps=1", "export_dtype=fp32")
    assert transformers.AutoModelForCausalLM.from_pretrained(output.folder / "final").dtype == torch.float32


@pytest.mark.soak
@pytest.mark.parametrize("family", ["jamba", "gemma3n_text", "deepseek_v32"])
def test_weights_that_a_model_reads_directly_are_not_quantized(pair, tmp_path, family):
    settings = ("max_steps=1", "dtype=bf16")
    plain = train(pair(family), tmp_path, *settings, into="plain")
    quantized = train(pair(family), tmp_path, *settings, "teacher_model.quantize=int8", "model.quantize=int8")
    assert quantized.column("loss") == pytest.approx(plain.column("loss"), rel=0.03)


def test_no_document_is_blamed_for_a_fault_in_all_passes(pair, tmp_path):
    output = train(pair(UNPACKED), tmp_path, inject("backward_nan", step=2), "epochs=2")
    assert output.incident(2)["cause"] == "student_backward"


def test_quantized_experts_serve_as_teacher_and_under_qlora(pair, tmp_path):
    toys = pair("gpt_oss")
    settings = ("teacher_model.quantize=int8", "model.quantize=int8")
    experts = built(toys, tmp_path, *settings).models["teacher"].module.model.layers[0].mlp.experts
    assert set(experts.quantizers) == {"gate_up_proj", "down_proj"}
    plain, quantized = train(toys, tmp_path, into="plain"), train(toys, tmp_path, *settings)
    assert quantized.column("kd_loss") == pytest.approx(plain.column("kd_loss"), rel=0.03)
    assert quantized.column("kd_loss") != plain.column("kd_loss")


@pytest.mark.parametrize("family", ["gpt2", "lfm2", "qwen3_5", "rwkv"])
def test_batched_greedy_decoding_equals_that_of_transformers(pair, tmp_path, family):
    toys = pair(family)
    run, reference = built(toys, tmp_path), hf_oracle.load(toys.student)
    assert run.student.spec.has_own_cache or family not in HYBRIDS
    requests = [Request(np.arange(5, 5 + n), room) for n, room in ((11, 5), (1, 3), (10, 7))]
    generator = local_generator(run.student, run.world, run.mode, batch_size=3)
    completions = complete_all(generator, requests, SamplingParams(temperature=0))
    for request, completion in zip(requests, completions, strict=True):
        logits = reference(torch.tensor([[*request.tokens, *completion.tokens]])).logits[0]
        assert len(completion.tokens) == request.max_new_tokens
        assert completion.tokens == logits[len(request.tokens) - 1 : -1].argmax(-1).tolist()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("family", "fault", "cause", "module"),
    [
        ("gpt_oss", "fast_attention", "fast_attention", "model.layers.0.self_attn"),
        ("gpt2", "backward_nan", "student_backward", "transformer.h.3"),
        ("lfm2", "poisoned_document", "document", "model.layers.3"),
        (UNPACKED, "poisoned_document", "document", "transformer.h.3"),
    ],
)
def test_replay_names_the_cause_and_the_module(pair, tmp_path, family, fault, cause, module):
    rows = [chat("Count.", f"{n} " * 9) for n in range(3)]
    output = train(pair(family), tmp_path, inject(fault, step=2), "epochs=2", "dtype=bf16", rows=rows)
    diagnosis = replay(output.folder / "incidents/step_2")
    assert (diagnosis.cause, diagnosis.first_bad_module.module) == (cause, module)
    assert diagnosis.first_bad_module.documents == output.incident(2).get("injected_into", [])


@pytest.mark.slow
def test_a_resume_continues_exactly_and_refuses_another_config(pair, tmp_path):
    toys = Toys(shutil.copytree(pair("gemma3").student, tmp_path / "student"), pair("gemma3").teacher)
    settings = (ALL_WEIGHTS, "epochs=3", *PLAIN_SGD, "optimizer.lr=0.1", "optimizer.momentum=0.9")
    straight = train(toys, tmp_path, *settings, into="straight")
    train(toys, tmp_path, *settings, "max_steps=1", into="resumed")
    resumed = (*settings, "resume_from_checkpoint=True")
    assert_same_weights(train(toys, tmp_path, *resumed, into="resumed"), straight)
    edit_json(toys.student / "config.json", lambda config: config["text_config"].update(sliding_window=5))
    with pytest.raises(UserError, match="sliding_window"):
        train(toys, tmp_path, *resumed, "max_steps=3", into="resumed")


def test_layerdrop_is_refused_where_it_would_hang_the_ranks(tmp_path):
    model = hf_oracle.load(write_tiny(tmp_path, "opt", layerdrop=0.1))
    with pytest.raises(UserError, match="skips layers at random"):
        check_ranks_train_same_weights(model, "opt")


def test_lora_leaves_weights_alone_that_layers_share():
    blocks = {
        name: torch.nn.ModuleDict({"up_proj": torch.nn.Linear(2, 2), "down_proj": torch.nn.Linear(2, 2)})
        for name in "ab"
    }
    blocks["b"].up_proj.weight = blocks["a"].up_proj.weight
    assert lora_targets(blocks, {"mlp"}) == ["a.down_proj", "b.down_proj"]


def test_an_encoder_is_refused(toys, tmp_path):
    with pytest.raises(UserError, match="not causal"):
        built(Toys(toys.student, write_tiny(tmp_path / "bert", "bert", is_decoder=False)), tmp_path)


def test_a_head_that_we_cannot_reproduce_is_refused(pair, tmp_path, monkeypatch):
    toys, model_class = pair("granite"), type(hf_oracle.load(pair("granite").student))
    own_forward = model_class.forward

    def forward(*args, **kwargs):
        output = own_forward(*args, **kwargs)
        output.logits = output.logits.clamp(min=-10)
        return output

    monkeypatch.setattr(model_class, "forward", forward)
    with pytest.raises(UserError, match="more than a scale and a soft cap"):
        built(toys, tmp_path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "never runs"),
        ({"architectures": ["GraniteForSequenceClassification"]}, "does not predict the next token"),
        ({"num_hidden_layers": 3}, "has no place for"),
        ({"num_hidden_layers": 5}, "has no tensor"),
        ({"intermediate_size": 64}, "has shape"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_its_code_never_runs(pair, tmp_path, fields, message):
    student = shutil.copytree(pair("granite").student, tmp_path / "student")
    (student / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(student / "config.json", lambda config: config.update(fields))
    with pytest.raises(UserError, match=message):
        built(Toys(student, pair("granite").teacher), tmp_path)
    assert not (tmp_path / "ran").exists()

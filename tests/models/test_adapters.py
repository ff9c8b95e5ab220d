"""A PEFT adapter as the student's starting point and as the teacher, against PEFT itself."""

import json
import math
import shutil

import pytest
import torch
from huggingface_hub import constants
from support import oracle, peft_oracle
from support.families import write_tiny
from support.peft_oracle import write_adapter
from support.runs import CONFIG, PLAIN_SGD, assert_same_weights, demo_chats, edit_json, inject, weights_in

from tt_ext import teacher
from tt_ext.answers.evaluate import evaluate
from tt_ext.cli import main
from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.runtime import hub
from tt_ext.training.replay import replay

ROWS = demo_chats(2)
ONE_STEP = (*PLAIN_SGD, "max_steps=1", "model.train_tokens=null")
NO_TEACHER = ("teacher=null", "kd_ratio=0")

ADAPTERS = {
    "patterns": (
        "tied",
        {
            "rank_pattern": {"layers.1.self_attn.q_proj": 2},
            "alpha_pattern": {"up_proj": 20},
            "use_rslora": True,
        },
    ),
    "dora_in_one_layer": (
        "untied",
        {"use_dora": True, "target_modules": ["k_proj"], "layers_to_transform": [1]},
    ),
    "tied_token_rows": ("tied", {"trainable_token_indices": [1, 2, 9]}),
    "unsorted_token_rows": ("tied", {"trainable_token_indices": [9, 2, 1]}),
    "untied_token_rows": ("untied", {"trainable_token_indices": {"embed_tokens": [1, 2], "lm_head": [1, 2]}}),
    "saved_modules": ("untied", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "saved_head_of_tied": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved_embedding_of_tied": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "conv1d": ("gpt2", {"use_dora": True, "fan_in_fan_out": True, "trainable_token_indices": [1, 2]}),
    "soft_capped": ("gemma2", {"modules_to_save": ["lm_head"], "use_rslora": True}),
    "scaled": ("granite", {"target_modules": ["q_proj", "lm_head"]}),
    "multimodal": ("gemma3", {"target_modules": r".*language_model.*\.(q|down)_proj"}),
    "lora_on_tied_head": ("tied", {"target_modules": ["v_proj", "lm_head"], "use_dora": True}),
}


@pytest.fixture(scope="module")
def bases(toys, tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    others = {family: write_tiny(root / family, family) for family in ("gpt2", "gemma2", "granite", "gemma3")}
    return others | {"tied": toys.student, "untied": write_toy(root / "untied", seed=3)}


@pytest.mark.parametrize("name", [name for name in ADAPTERS if name != "unsorted_token_rows"])
def test_a_student_takes_the_step_that_peft_takes(run, bases, name):
    kind, settings = ADAPTERS[name]
    adapter = write_adapter(run.root / "adapter", bases[kind], **settings)
    output = run(f"student={adapter}", run.data(ROWS), *ONE_STEP, *NO_TEACHER)
    peft_oracle.assert_took_step(output, bases[kind], adapter, bases[kind], ROWS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["patterns", "unsorted_token_rows", "saved_modules", "lora_on_tied_head", "soft_capped", "scaled"]
)
def test_a_teacher_gives_the_logits_of_peft_live_and_cached(run, toys, bases, name, capsys):
    kind, settings = ADAPTERS[name]
    adapter = write_adapter(run.root / "adapter", bases[kind], **settings)
    models = oracle.load(toys.student), peft_oracle.load(bases[kind], adapter)
    expected = oracle.divergence(*(oracle.supervised_logits(m, toys.student, ROWS)[0] for m in models)).mean()
    given = (f"teacher={adapter}", run.data(ROWS), "max_steps=1")
    assert run(*given).steps[0]["kd_loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert run(*given, run.cache(*given)).steps[0]["kd_loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert "nothing to teach" not in "".join(capsys.readouterr())


def test_the_component_loads_an_adapter_when_it_is_called_directly(toys, tmp_path):
    adapter, tokens = write_adapter(tmp_path, toys.student, use_dora=True), torch.arange(12)[None]
    expected = peft_oracle.load(toys.student, adapter)(tokens).logits.float()
    torch.testing.assert_close(teacher.from_pretrained(str(adapter))(tokens), expected, atol=1e-4, rtol=1e-4)


def test_our_own_adapter_goes_on_as_an_unbroken_run_does(run):
    settings = (run.data(ROWS), *PLAIN_SGD, "optimizer.lr=0.1", "model.train_tokens=[1,2]")
    first = run(*settings, "max_steps=1")
    # The adapter's token rows stay trained, although the config no longer lists them.
    second = run(*settings, f"student={first.folder / 'adapter'}", "model.train_tokens=null", "max_steps=1")
    assert_same_weights(second, run(*settings), 1e-6)


def test_a_rank_that_disagrees_with_the_adapter_is_reported(run, toys, capsys):
    student = f"student={write_adapter(run.root / 'adapter', toys.student)}"
    run(student, "max_steps=1")
    assert "Not used: model.lora_rank=16" in "".join(capsys.readouterr())
    run(student, "max_steps=1", "model.lora_rank=4")
    assert "Not used" not in "".join(capsys.readouterr())


def test_a_resume_and_a_cache_notice_another_adapter(run, toys):
    adapter = write_adapter(run.root / "adapter", toys.student)
    student, as_teacher = f"student={adapter}", (f"teacher={adapter}", run.data(ROWS))
    run(student, "max_steps=1", into="run")
    assert_same_weights(run(student, "resume_from_checkpoint=True", into="run"), run(student))
    cache = run.cache(*as_teacher)
    with pytest.raises(UserError, match="Cannot use the checkpoint"):
        run("model.lora_rank=4", "max_steps=3", "resume_from_checkpoint=True", into="run")
    edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=7))
    with pytest.raises(UserError, match="the adapter that the student began from has changed"):
        run(student, "max_steps=3", "resume_from_checkpoint=True", into="run")
    with pytest.raises(UserError, match="has other weights"):
        run(*as_teacher, cache)


def test_a_cache_serves_when_the_adapters_base_is_gone(run, toys):
    base = shutil.copytree(toys.teacher, run.root / "base")
    given = (f"teacher={write_adapter(run.root / 'adapter', base)}", run.data(ROWS), "max_steps=1")
    cache, live = run.cache(*given), run(*given)
    shutil.rmtree(base)
    assert run(*given, cache).steps[0]["kd_loss"] == pytest.approx(live.steps[0]["kd_loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"r": 5}, "of shape"),
        ({"use_dora": True}, "has no tensor for .*magnitude"),
        ({"base_model_name_or_path": "/gone/model"}, "Set base_model_name_or_path"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(toys, tmp_path, change, message):
    edit_json(
        write_adapter(tmp_path, toys.student) / "adapter_config.json", lambda config: config.update(change)
    )
    with pytest.raises(UserError, match=message):
        teacher.from_pretrained(str(tmp_path))


def test_a_merged_model_with_its_adapter_beside_it_is_not_adapted_twice(toys, tmp_path):
    folder, tokens = shutil.copytree(toys.student, tmp_path / "both"), torch.arange(12)[None]
    write_adapter(folder, toys.student)
    assert torch.equal(*(teacher.from_pretrained(str(source))(tokens) for source in (folder, toys.student)))


def test_a_hub_adapter_and_its_base_are_both_pinned(run, toys, monkeypatch, capsys):
    def publish(repo, commit, folder):
        root = run.root / "hub" / f"models--{repo.replace('/', '--')}"
        shutil.copytree(folder, root / "snapshots" / commit)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs/main").write_text(commit)
        hub._commits.clear()  # as in a new process
        hub.download_files.cache_clear()

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(run.root / "hub"))
    adapter = write_adapter(run.root / "adapter", toys.student)
    edit_json(adapter / "adapter_config.json", lambda c: c.update(base_model_name_or_path="pinned/base"))
    publish("pinned/base", "a" * 40, toys.student)
    publish("pinned/adapter", "b" * 40, adapter)
    given = ("student=pinned/adapter", "teacher=pinned/adapter", run.data(ROWS))
    unbroken, cache = run(*given), run.cache(*given)
    assert_same_weights(run(*given, cache), unbroken, 1e-5)
    run(*given, "max_steps=1", into="run")

    publish("pinned/base", "c" * 40, write_toy(run.root / "other", seed=9, tie_word_embeddings=True))
    resumed = run(*given, "resume_from_checkpoint=True", into="run")
    assert_same_weights(resumed, unbroken)
    assert "Set model.base_revision" in capsys.readouterr().out
    exported = json.loads((resumed.folder / "adapter/adapter_config.json").read_text())
    assert (exported["base_model_name_or_path"], exported["revision"]) == ("pinned/base", "a" * 40)
    with pytest.raises(UserError, match="has other weights"):
        run(*given, cache)


def test_a_stock_recipe_cannot_load_its_base_weights_over_an_adapter(toys, tmp_path):
    model = teacher.from_pretrained(str(write_adapter(tmp_path, toys.student)))
    with pytest.raises(UserError, match="would discard some of it"):
        model.load_state_dict(teacher.from_pretrained(str(toys.student)).state_dict(), strict=False)


@pytest.mark.slow
def test_the_other_commands_take_adapters_with_qlora(run, toys, capsys):
    student = write_adapter(run.root / "student", toys.student, use_dora=True, trainable_token_indices=[2])
    given = (f"student={student}", f"teacher={write_adapter(run.root / 'teacher', toys.teacher)}")
    given += ("model.quantize=int8", "model.lora_rank=4", "val_data=0.05", inject("student_nan", step=2))
    main(["check", "--config", CONFIG, "--json", *toys.settings(run.root / "run", *given)])
    assert {check["status"] for check in json.loads(capsys.readouterr().out)["checks"]} == {"ok"}

    output = run(*given, into="run")
    assert replay(output.folder / "incidents/step_2").first_bad_module.model == "student"
    main(["export", str(output.folder), "--to", str(run.root / "exported")])
    torch.testing.assert_close(weights_in(run.root / "exported"), output.weights, atol=0, rtol=0)
    evaluate(load_config(CONFIG, toys.settings(output.folder, *given)))
    perplexity = json.loads((output.folder / "evaluation.json").read_text())["scores"]["after"]["perplexity"]
    assert math.log(perplexity) == pytest.approx(output.validations[-1]["val_class_loss"], rel=1e-5)

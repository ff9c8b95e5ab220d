"""Whole runs on prompts, and with a prompt that only the teacher sees. The oracle is transformers in float64."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.runs import ALL_WEIGHTS, PLAIN_SGD, assert_same_weights, chat, inject, write_lines

from tt_ext.errors import UserError
from tt_ext.models.build import FORCE_TRANSFORMERS
from tt_ext.teacher import build
from tt_ext.training.replay import replay

SECRET = "Answer in French, and be brief."
PROMPT = f"teacher_prompt={SECRET}"
ROWS = [chat("Hi", "Hello", "And you?", "Fine"), chat("The sky?", "Blue") | {"teacher_prompt": "Rhyme."}]
PROMPTS = [{"prompt": f"What is {n} and {n * n}?"} for n in range(12)]
SAMPLING = ("on_policy.max_new_tokens=8", "tokenizer.max_seq_len=96")


def as_the_teacher_reads(rows):
    system = [{"role": "system", "content": row.get("teacher_prompt", SECRET)} for row in rows]
    return [{"messages": [first, *row["messages"]]} for first, row in zip(system, rows, strict=True)]


def test_a_step_matches_transformers_live_and_from_the_cache(run, toys):
    student = oracle.load(toys.student)
    logits, targets = oracle.supervised_logits(student, toys.student, ROWS)
    taught, _ = oracle.supervised_logits(oracle.load(toys.teacher), toys.student, as_the_teacher_reads(ROWS))
    figures = {
        "class_loss": F.cross_entropy(logits, targets),
        "kd_loss": oracle.divergence(logits, taught.detach()).mean(),
    }
    (sum(figures.values()) / 2).backward()
    expected = (
        {name: x.item() for name, x in figures.items()},
        {n: p.grad for n, p in student.named_parameters()},
    )
    settings = (run.data(ROWS), PROMPT, ALL_WEIGHTS, *PLAIN_SGD, "max_steps=1")
    oracle.assert_took_step(run(*settings), toys.student, expected)
    cache = run.cache(*settings)
    oracle.assert_took_step(run(*settings, cache), toys.student, expected, tolerance=1e-4)
    with pytest.raises(UserError, match=r"lacks .* documents"):
        run(*settings, cache, "teacher_prompt=Another.")


@pytest.mark.parametrize("on_transformers", ["0", "1"])
def test_a_lora_students_base_weights_teach_as_a_second_copy_does(
    run, toys, monkeypatch, capsys, on_transformers
):
    monkeypatch.setenv(FORCE_TRANSFORMERS, on_transformers)
    lora = ("model.apply_lora_to_output=True", "model.lora_dropout=0.2", "model.use_dora=True")
    same = (f"student={toys.teacher}", f"teacher={toys.teacher}", "optimizer.lr=0.02", "max_steps=3")
    for options in (lora, ["model.train_tokens=['<|im_end|>']"]):
        settings = (run.data(ROWS), PROMPT, *same, *options)
        with monkeypatch.context() as patch:
            patch.setattr(build.SharedBases, "teacher", None)
            shared = run(*settings)
        with monkeypatch.context() as patch:
            patch.setattr(build, "is_students_base_model", lambda *_: False)
            assert_same_weights(shared, run(*settings), 1e-5)
    assert "nothing to teach" not in capsys.readouterr().out


def test_an_incident_replays_with_the_teachers_prompt(run, toys):
    output = run(run.data(ROWS), PROMPT, f"teacher={toys.student}", inject("gradient_inf"))
    kd_loss = replay(output.folder / "incidents/step_1").metrics.terms["kd_loss"]
    assert kd_loss == output.incident(1)["measure"]["kd_loss"] > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("change", ["on_policy.temperature=0", "on_policy.max_new_tokens=2"])
def test_other_sampling_starts_a_new_baseline_only_for_validation_on_prompts(run, change):
    settings = (run.data(PROMPTS), PROMPT, "on_policy.fraction=1", *SAMPLING, "resume_from_checkpoint=True")
    settings += ("dataset.packed=False",)  # Packs leave room for the samples, so their length cannot change.
    answered = (f"val_{run.data(ROWS, 'answered.jsonl')}",)
    for into, validation, steps in (
        ("prompts", ("val_data=0.25",), [0, 2, 2, 3]),
        ("answered", answered, [0, 2, 3]),
    ):
        run(*settings, *validation, "max_steps=2", into=into)
        output = run(*settings, *validation, change, "max_steps=3", into=into)
        assert [line["step"] for line in output.validations] == steps


@pytest.mark.slow
def test_a_run_on_prompts_validates_under_fixed_seeds_and_resumes(run):
    settings = (
        run.data(PROMPTS),
        PROMPT,
        "on_policy.fraction=1",
        "val_data=0.25",
        "run_val_every_n_steps=1",
        *SAMPLING,
    )
    frozen = run(*settings, "optimizer.lr=1e-30")
    first, *later = ({name: x for name, x in line.items() if name != "step"} for line in frozen.validations)
    assert later == [first] * 2
    assert first == {"val_kd_loss": first["val_kd_loss"], "val_loss": first["val_kd_loss"] / 2}

    whole = run(*settings, "optimizer.lr=0.01", "max_steps=4")
    assert whole.column("on_policy") == [True] * 4 and all(whole.column("tokens"))
    assert whole.validations[-1]["val_loss"] < first["val_loss"]
    run(*settings, "optimizer.lr=0.01", into="resumed")
    assert_same_weights(
        whole,
        run(*settings, "optimizer.lr=0.01", "max_steps=4", "resume_from_checkpoint=True", into="resumed"),
    )


def test_a_mixed_run_leaves_no_step_empty(run, toys, tmp_path):
    answered = chat("The sky?", "Blue")
    rows = [PROMPTS[0], answered, PROMPTS[1], answered, *PROMPTS[2:4]]
    validation = write_lines(tmp_path / "val.jsonl", [chat("Hi", "Hello"), PROMPTS[5]])
    order = ("dataset.packed=False", "batch_size=2", "shuffle=False", "max_steps=3", f"val_data={validation}")
    output = run(run.data(rows), "on_policy.fraction=0.5", *order, *SAMPLING)
    assert output.column("on_policy") == [None, True, True]
    assert output.column("completions") == [None, 2, 2]
    figures, _ = oracle.step(toys.student, toys.teacher, [answered])
    torch.testing.assert_close(output.steps[0]["loss"], figures["loss"], rtol=1e-5, atol=0)
    figures, _ = oracle.step(toys.student, toys.teacher, [chat("Hi", "Hello")])
    torch.testing.assert_close(
        output.validations[0]["val_class_loss"], figures["class_loss"], rtol=1e-5, atol=0
    )
    notes = json.loads((output.folder / "run.json").read_text())["data"]["notes"]
    assert "4 prompts have no answer. On-policy steps use them." in notes[0]


def test_the_guard_rolls_back_weights_that_diverge_on_prompts(run):
    settings = (run.data(PROMPTS), "on_policy.fraction=1", ALL_WEIGHTS, *SAMPLING, "guard.rollback_after=2")
    output = run(*settings, inject("divergence", step=3), "max_steps=6", "save_every_n_steps=2")
    assert 2 in output.column("rolled_back_to")


def test_held_out_prompts_need_no_teacher_cache(run, tmp_path, capsys):
    settings = (run.data(ROWS), f"val_data={write_lines(tmp_path / 'val.jsonl', PROMPTS)}")
    assert run(*settings, run.cache(*settings)).validations == []
    assert "Only evaluation uses them" in capsys.readouterr().out

"""Off-policy steps, and then on-policy steps with their own divergence and rate."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import oracle
from support.runs import (
    ALL_WEIGHTS,
    PLAIN_SGD,
    assert_same_weights,
    chat,
    edit_json,
    edit_weights,
    inject,
    weights_in,
)

from tt_ext.errors import UserError
from tt_ext.guard.toys import write_toy
from tt_ext.losses.objective import AnyEndToken, HiddenStates
from tt_ext.training.best_checkpoint import Objective, decide
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.replay import replay

STAGES = "on_policy={fraction: 1, start: 0.5, divergence: reverse_kl, lr_factor: 0.25, max_new_tokens: 6}"
RESUME = "resume_from_checkpoint=True"
ROW = chat("Name a colour", "Red, for one.")


@pytest.fixture
def samples(monkeypatch):
    found, sample = [], Rollouts._sample

    def recording(*arguments):
        result = sample(*arguments)
        found.extend(result[0])
        return result

    monkeypatch.setattr(Rollouts, "_sample", recording)
    return found


def reverse_kl_on(sample, student, teacher, temperature=1.0):
    tokens = torch.tensor(sample.tokens)[None].long()
    logits = [model(tokens).logits[0, :-1][sample.supervised[1:]] for model in (student, teacher)]
    return oracle.divergence(logits[0], logits[1].detach(), "reverse_kl", temperature).mean()


def test_each_stage_takes_its_own_step(run, toys, samples):
    settings = (run.data([ROW]), ALL_WEIGHTS, *PLAIN_SGD, "optimizer.lr=0.1", "kd_loss.temperature=2")
    first = run(*settings, "kd_ratio=0.7", "max_steps=1")
    both = run(*settings, "kd_ratio=0.7", "max_steps=2", STAGES)
    figures, _ = oracle.step(toys.student, toys.teacher, [ROW], ratio=0.7, temperature=2)
    assert both.column("on_policy") == [None, True]
    assert both.column("lr") == pytest.approx([0.1, 0.025])

    student = oracle.load(first.folder / "final")
    (loss := 0.7 * reverse_kl_on(samples[0], student, oracle.load(toys.teacher), 2)).backward()
    assert both.column("loss") == pytest.approx([figures["loss"], loss.item()], rel=1e-5)
    expected = {name: (p - 0.025 * p.grad).detach().float() for name, p in student.named_parameters()}
    torch.testing.assert_close(weights_in(both.folder / "final"), expected, rtol=0, atol=3e-7)
    assert max(p.grad.abs().max() for p in student.parameters()) * 0.025 > 1e-4


def test_validation_measures_the_last_stages_objective_from_the_start(run, toys, samples):
    held_out = run.data([ROW], "held_out.jsonl")
    output = run(f"val_{held_out}", STAGES, "kd_ratio=0.7", "max_steps=4", "keep_last_n_checkpoints=1")
    first = output.validations[0]
    expected = reverse_kl_on(samples[0], oracle.load(toys.student), oracle.load(toys.teacher)).item()
    assert [line["step"] for line in output.validations] == [0, 2, 4]
    assert (first["val_on_policy_loss"], first["val_loss"]) == pytest.approx(
        (expected, 0.7 * expected), rel=1e-5
    )
    figures, _ = oracle.step(toys.student, toys.teacher, [ROW])
    assert first["val_kd_loss"] == pytest.approx(figures["kd_loss"], rel=1e-5)
    assert (output.folder / "checkpoints/step_2").is_dir()


@pytest.mark.parametrize(
    "stop", [pytest.param(2, marks=pytest.mark.soak), 3, pytest.param(4, marks=pytest.mark.soak)]
)
def test_resume_is_exact_across_the_change(run, stop):
    # This scheduler computes each rate from the last one.
    schedule = "lr_scheduler={_component_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}"
    settings = (STAGES, schedule, "max_steps=6", "save_every_n_steps=1", "keep_last_n_checkpoints=null")
    straight = run(*settings)
    with pytest.raises(BaseException, match=f"Stopped after step {stop}"):
        run(*settings, inject("signal", step=stop), into="broken")
    resumed = run(*settings, RESUME, into="broken")
    assert_same_weights(resumed, straight)
    assert resumed.column("lr") == pytest.approx([5e-4 * 0.5**n * (1 if n < 3 else 0.25) for n in range(6)])
    guards = [
        json.loads((x.folder / "checkpoints/step_6/state.json").read_text())["guard"]
        for x in (resumed, straight)
    ]
    assert guards[0] == guards[1]


def test_a_longer_run_has_a_longer_first_stage(run):
    run(STAGES, "max_steps=2", into="run")
    longer = run(STAGES, "max_steps=8", RESUME, into="run")
    assert longer.column("on_policy") == [None, True, None, None, True, True, True, True]


def test_the_guard_compares_each_step_with_its_own_kind(run, tmp_path):
    """Here the on-policy loss is far above the other, as it is for a student that has only seen good text."""
    (tmp_path / "small_loss.py").write_text(
        "def Loss():\n    return lambda s, t, y: 1e-4 * (s - t).square().mean()\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        settings = ("~kd_loss", "kd_loss=small_loss.Loss", "kd_ratio=1", "max_steps=20", STAGES)
        output = run(*settings, inject("spike", step=19))
    norms = output.column("grad_norm")
    assert min(norms[10:]) > 10 * max(norms[:10])
    assert [line["step"] for line in output.steps if line["skipped"]] == [19]


def test_a_replay_uses_the_divergence_of_its_step(run):
    output = run(STAGES, "max_steps=2", inject("gradient_inf", step=2))
    assert replay(output.folder / "incidents/step_2").metrics.loss == output.steps[1]["loss"]


@pytest.mark.parametrize("guard", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_second_stage_that_does_harm_is_not_exported(run, guard):
    harmful = ("on_policy.lr_factor=3000", f"guard.enabled={guard}", "keep_last_n_checkpoints=1")
    settings = (ALL_WEIGHTS, "val_data=0.2", "optimizer.lr=1e-3")
    assert_same_weights(run(*settings, STAGES, *harmful, "max_steps=8"), run(*settings, "max_steps=4"))


def test_patience_does_not_end_the_first_stage(run):
    patience = ("val_data=0.05", "run_val_every_n_steps=1", "early_stopping_patience=1", "optimizer.lr=1e-30")
    assert len(run(STAGES, *patience, "max_steps=8").steps) == 5


def test_what_cannot_work_is_refused(run):
    with pytest.raises(UserError, match="no step is on-policy"):
        run("on_policy.start=0.5")
    with pytest.raises(UserError, match="needs answers for the off-policy steps"):
        run(STAGES, run.data([chat("Name a colour")]))
    with pytest.raises(UserError, match="on_policy needs a live teacher"):
        run(STAGES, "teacher_cache=somewhere")
    with pytest.raises(UserError, match=r"lr_factor is 1e\+45, but"):
        run(STAGES, "on_policy.lr_factor=1e45")
    assert run(STAGES, "on_policy.fraction=0").column("on_policy") == [None, None]
    run("on_policy.divergence=null", into="plain")
    with pytest.raises(UserError, match="no step is on-policy"):
        run(RESUME, "max_steps=4", "on_policy.start=0.5", into="plain")


def test_a_second_stage_with_no_step_is_pointed_out(run, capsys):
    run(STAGES, "on_policy.fraction=0.5")
    assert "none of the 2 steps is on-policy" in capsys.readouterr().out


def test_a_base_teacher_follows_the_labels_at_the_end_of_a_turn(run, toys, tmp_path):
    teacher = shutil.copytree(toys.teacher, tmp_path / "base")
    for name in ("config.json", "generation_config.json"):
        edit_json(teacher / name, lambda fields: fields.update(eos_token_id=0))
    settings = (f"teacher={teacher}", run.data([ROW]), "kd_ratio=1", "kd_loss.chunk_size=3")
    output = run(*settings, inject("gradient_inf"))
    ours, theirs = (
        oracle.supervised_logits(oracle.load(x), toys.student, [ROW])[0].detach()
        for x in (toys.student, teacher)
    )
    theirs[-1, 2] = theirs[-1].logsumexp(-1) + 5
    assert output.steps[0]["loss"] == pytest.approx(oracle.divergence(ours, theirs).mean().item(), rel=1e-5)
    assert replay(output.folder / "incidents/step_1").metrics.loss == output.steps[0]["loss"]


def test_on_samples_the_teachers_end_token_teaches_the_students():
    student, teacher = torch.tensor([[3.0, 0.0, 1.0]]), torch.tensor([[4.0, 0.0, -20.0]])
    taught = AnyEndToken(HiddenStates(teacher, torch.clone), [2], [0], 1.0).logits(student, slice(None))
    assert taught.softmax(-1)[0].tolist() == pytest.approx(teacher.softmax(-1)[0].flip(0).tolist(), abs=0.01)


@pytest.mark.parametrize(
    ("on_answers", "on_samples", "step"),
    [(0.4, 0.9, 2), (0.4, 3.0, 2), (6.0, 6.0, None), (None, 0.9, 2), (None, 6.0, None)],
)
def test_ending_the_loops_of_the_start_does_not_excuse_a_destroyed_model(on_answers, on_samples, step):
    def scored(answers, samples, loops):
        tokens = np.tile([10.0 * (on_answers is not None), 10.0], (20, 1))
        return Objective(tokens * [answers or 0, samples], tokens, np.array([0.0, 1.0]), 20, loops)

    assert decide({0: scored(0.5, 0.02, 20), 2: scored(on_answers, on_samples, 0)}, 2, "it").step == step


def test_the_students_own_end_token_is_not_punished(run, toys, tmp_path, samples):
    """The teacher ends a turn with token 2 alone, and the student with 0 too."""
    student = shutil.copytree(toys.student, tmp_path / "student")
    edit_json(student / "generation_config.json", lambda fields: fields.update(eos_token_id=[0, 2]))
    settings = (f"student={student}", run.data([ROW]), ALL_WEIGHTS, *PLAIN_SGD, "kd_loss.temperature=2")
    settings += (STAGES, "on_policy={start: 0, lr_factor: 1}", "kd_ratio=1", "max_steps=1")
    output = run(*settings)
    tokens, models = (
        torch.tensor(samples[0].tokens)[None].long(),
        [oracle.load(x) for x in (student, toys.teacher)],
    )
    logits = [model(tokens).logits[0, :-1][samples[0].supervised[1:]] / 2 for model in models]
    merged = [torch.cat([x[:, [0, 2]].logsumexp(-1, keepdim=True), x[:, 1:2], x[:, 3:]], 1) for x in logits]
    (loss := 4 * oracle.divergence(merged[0], merged[1].detach(), "reverse_kl").mean()).backward()
    assert loss.item() != pytest.approx(reverse_kl_on(samples[0], *models, 2).item(), rel=1e-4)
    gradients = {name: p.grad for name, p in models[0].named_parameters()}
    oracle.assert_took_step(output, student, ({"loss": loss.item()}, gradients))

    failed = run(*settings, "max_steps=2", inject("gradient_inf"))
    assert replay(failed.folder / "incidents/step_1").metrics.loss == output.steps[0]["loss"]


@pytest.mark.slow
def test_a_student_that_learns_to_loop_is_not_exported(run, toys, tmp_path, capsys):
    def only_one_token(weights):
        weights["model.embed_tokens.weight"].fill_(100)
        weights["model.norm.weight"].fill_(1)
        weights["lm_head.weight"][7] = 0.6

    edit_weights(teacher := write_toy(tmp_path / "monotone"), only_one_token)
    settings = (f"teacher={teacher}", ALL_WEIGHTS, "kd_ratio=1", "optimizer.lr=1e-4", "val_data=0.2")
    stages = "on_policy={fraction: 1, start: 0.25, lr_factor: 300, max_new_tokens: 32}"
    output = run(*settings, stages, "max_steps=16")
    assert output.column("loop_rate")[-1] == 1 and output.column("loop_rate")[4] == 0
    assert output.validations[-1]["val_loss"] < output.validations[1]["val_loss"] / 10
    said = capsys.readouterr().out
    assert "repeat themselves until they are cut off" in said
    assert "Step 4 is exported, since the last step repeats itself" in said
    assert_same_weights(output, run(*settings, "max_steps=4"))
    assert "on-policy" not in (output.folder / "final/README.md").read_text()
    by_loss = run(*settings, stages, "max_steps=16", "early_stopping_patience=3", "run_val_every_n_steps=16")
    assert by_loss.validations[-1]["val_loss"] < by_loss.validations[1]["val_loss"]
    assert_same_weights(by_loss, output)

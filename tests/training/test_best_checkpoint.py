"""Which step a run exports. transformers scores the export, so the oracle shares no code with the choice."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import oracle
from support.runs import ALL_WEIGHTS, Output, Runner, Toys, demo_chats, inject, weights_in

from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.training.best_checkpoint import Objective, decide
from tt_ext.training.optimizer import ScheduledOptimizer

KNOWN = demo_chats(8)
RESUME = "resume_from_checkpoint=True"
FINE_TUNING = (ALL_WEIGHTS, "kd_ratio=0", "batch_size=2")


@pytest.fixture(scope="module")
def learned(toys, tmp_path_factory):
    run = Runner(toys, tmp_path_factory.mktemp("learned"))
    final = run(run.data(KNOWN), *FINE_TUNING, "optimizer.lr=0.02", "max_steps=30").folder / "final"
    return Toys(final, final)


@pytest.fixture
def run(learned, tmp_path):
    return Runner(learned, tmp_path)


def class_loss(folder, rows):
    logits, targets = oracle.supervised_logits(oracle.load(folder), folder, rows)
    return torch.nn.functional.cross_entropy(logits, targets).item()


def ascend_after(monkeypatch, steps):
    """The later updates climb the loss, too slowly for the guard to roll them back."""
    update, count = ScheduledOptimizer.update, iter(range(1000))

    def turned(self, *arguments):
        self.optimizer.param_groups[0]["maximize"] = next(count) >= steps
        update(self, *arguments)

    monkeypatch.setattr(ScheduledOptimizer, "update", turned)


def record_of(output):
    return json.loads((output.folder / "run.json").read_text())


SLOWLY = ("optimizer.lr=0.0002", "optimizer.betas=[0.0,0.99]")


def test_the_best_checkpoint_is_exported_if_the_last_is_clearly_worse(run, monkeypatch):
    ascend_after(monkeypatch, 4)
    data = run.data(KNOWN)
    settings = (data, f"val_{data}", *FINE_TUNING, *SLOWLY, "run_val_every_n_steps=2", "max_steps=7")
    output = run(*settings, "keep_last_n_checkpoints=1", into="run")
    losses = {line["step"]: line["val_loss"] for line in output.validations}
    assert losses[4] < losses[7] < losses[0]
    assert record_of(output)["exported_step"] == 4
    assert class_loss(output.folder / "final", KNOWN) == pytest.approx(losses[4], rel=1e-4)
    assert "Step 4 is exported" in (output.folder / "report.html").read_text()

    main(["export", str(output.folder), "--step", "last", "--to", str(run.root / "last")])
    assert class_loss(run.root / "last", KNOWN) == pytest.approx(losses[7], rel=1e-4)
    best = output.weights
    main(["export", str(output.folder), "--to", str(run.root / "default")])
    torch.testing.assert_close(weights_in(run.root / "default"), best, atol=0, rtol=0)
    # Another objective starts a new baseline, and the best checkpoint outlasts the saves that follow.
    run(*settings, RESUME, "max_steps=9", "save_every_n_steps=1", "kd_ratio=0.01", into="run")
    assert record_of(output)["exported_step"] == 4
    torch.testing.assert_close(output.weights, best, atol=0, rtol=0)


def test_a_checkpoint_between_validations_is_scored_and_kept(run, monkeypatch):
    monkeypatch.setattr("tt_ext.training.best_checkpoint.STEPS_BETWEEN_SAMPLES", 2)
    ascend_after(monkeypatch, 4)
    data, saving = (
        run.data(KNOWN),
        ("save_every_n_steps=2", "keep_last_n_checkpoints=1", "run_val_every_n_steps=1000"),
    )
    output = run(data, f"val_{data}", *FINE_TUNING, *SLOWLY, *saving, "max_steps=7")
    first, last = (line["val_loss"] for line in output.validations)
    best = class_loss(output.folder / "final", KNOWN)
    assert best < last < first and record_of(output)["exported_step"] == 4

    shutil.rmtree(output.folder / "checkpoints/step_4")
    run(RESUME, "max_steps=7", into=output.folder.name)
    assert class_loss(output.folder / "final", KNOWN) == best


def test_one_validation_row_that_improves_does_not_hide_harm(run, monkeypatch):
    ascend_after(monkeypatch, 0)
    losses = iter([{"loss": 2.0}, {"loss": 1.9}])
    monkeypatch.setattr("tt_ext.training.trainer.validation_losses", lambda *_, **__: next(losses))
    with pytest.raises(UserError, match=r"worse\. On a sample of its training data"):
        run(run.data(KNOWN), "val_data=0.1", *FINE_TUNING, *SLOWLY, "max_steps=3")


def test_the_initial_weights_are_never_exported_as_a_checkpoint(run, monkeypatch):
    ascend_after(monkeypatch, 0)
    settings = (
        run.data(KNOWN),
        *FINE_TUNING,
        *SLOWLY,
        "save_every_n_steps=1",
        "keep_last_n_checkpoints=null",
    )
    with pytest.raises(UserError, match="training made the student worse"):
        run(*settings, inject("student_nan", step=1), "max_steps=4")


def test_validation_data_that_is_edited_in_place_gets_a_new_baseline(run):
    settings = (run.data(KNOWN), f"val_{run.data(KNOWN[:2], 'held.jsonl')}", *FINE_TUNING, *SLOWLY)
    run(*settings, into="run")
    run.data(KNOWN[2:4], "held.jsonl")
    output = run(*settings, RESUME, "max_steps=3", into="run")
    assert [line["step"] for line in output.validations if line.get("new_baseline")] == [2]


@pytest.mark.parametrize(("held_out", "guard"), [(8, True), (1, True), (0, True), (0, False)])
def test_a_run_that_only_did_harm_exports_nothing(run, monkeypatch, held_out, guard):
    ascend_after(monkeypatch, 0)
    validation = f"val_{run.data(KNOWN[:held_out], 'held.jsonl')}" if held_out else "val_data=null"
    settings = (run.data(KNOWN), validation, *FINE_TUNING, *SLOWLY, "max_steps=3", f"guard.enabled={guard}")
    with pytest.raises(UserError, match="training made the student worse") as caught:
        run(*settings, into="run")
    output = Output(run.root / "run")
    assert caught.value.exit_status == 1
    assert not (output.folder / "final").exists() and record_of(output)["exported_step"] is None
    assert "No model is saved" in (output.folder / "report.html").read_text()
    main(["export", str(output.folder), "--to", str(run.root / "anyway")])
    assert class_loss(run.root / "anyway", KNOWN) > class_loss(run.toys.student, KNOWN)


def test_a_measure_that_the_run_did_not_train_for_decides_nothing(run, toys):
    """A random teacher takes the student away from the labels, which an on-policy step never sees."""
    data, sampling = run.data(KNOWN), "on_policy={fraction: 1, max_new_tokens: 8}"
    settings = (ALL_WEIGHTS, f"teacher={toys.teacher}", "kd_ratio=0.1", "optimizer.lr=0.005", "max_steps=4")
    output = run(data, f"val_{data}", sampling, *settings)
    first, last = (line["val_loss"] for line in output.validations)
    assert last > 1.05 * first
    assert record_of(output)["exported_step"] == 4 and weights_in(output.folder / "final")


def scored(losses, tokens):
    return Objective((losses * tokens)[:, None], tokens[:, None].astype(float), np.ones(1))


@pytest.mark.parametrize("count", [2, 5, 40])
def test_noise_seldom_counts_as_worse_and_a_shift_does(count):
    random = np.random.default_rng(0)

    def share_called_worse(shift, noise):
        called = 0
        for _ in range(1000):
            tokens, before = random.integers(20, 100, count), random.uniform(1, 3, count)
            after = before + random.normal(shift, noise, count)
            called += scored(after, tokens).is_clearly_worse_than(scored(before, tokens))
        return called / 1000

    assert share_called_worse(0, 0.15) < 0.025
    assert share_called_worse(0.1, 0.001) > 0.99
    assert share_called_worse(0.005, 0) == 0  # Certain, but too small to matter.


def test_a_checkpoint_that_is_no_worse_than_the_start_is_still_exported():
    tokens = np.full(10, 50)
    scores = {step: scored(np.full(10, loss), tokens) for step, loss in {0: 2.0, 5: 2.01, 9: 2.3}.items()}
    assert decide(scores, 9, "data").step == 5

"""The guard rolls back only weights that have diverged. The student here has learned, so it has something to lose."""

import json
import math

import pytest
import torch
from support.runs import (
    ALL_WEIGHTS,
    Output,
    Runner,
    Toys,
    assert_same_weights,
    chat,
    demo_chats,
    inject,
    skipping,
)

from tt_ext.data.loader import Cursor
from tt_ext.errors import UserError
from tt_ext.guard.divergence import Losses, ReferenceStep, ReferenceSteps, Score, rollback_target
from tt_ext.guard.health import StepMetrics
from tt_ext.runtime.exits import Stopped
from tt_ext.teacher.live import LiveTeacher
from tt_ext.training.step import TrainingStep

RESUME = "resume_from_checkpoint=True"
PROSE = demo_chats(8)
IN_ORDER = (ALL_WEIGHTS, "shuffle=False", "dataset.packed=False", "max_steps=null")
ODD_ROW = chat("Draw a line", "=" * 60)


@pytest.fixture(scope="module")
def learned(toys, tmp_path_factory):
    run = Runner(toys, tmp_path_factory.mktemp("learned"))
    settings = (ALL_WEIGHTS, "kd_ratio=0", "optimizer.lr=0.02", "batch_size=2", "max_steps=60")
    output = run(run.data(PROSE), *settings)
    assert output.steps[-1]["loss"] < 1
    return Toys(output.folder / "final", output.folder / "final")


@pytest.fixture
def run(learned, tmp_path):
    return Runner(learned, tmp_path)


def prose(count):
    return (PROSE * count)[:count]


def skipped(output):
    return [line["step"] for line in output.steps if line["skipped"]]


def rollbacks(output):
    return [line["rolled_back_to"] for line in output.steps if "rolled_back_to" in line]


def outcome(output):
    return json.loads((output.folder / "run.json").read_text())["outcome"]


def checkpoints(output):
    return sorted(int(path.name.removeprefix("step_")) for path in output.folder.glob("checkpoints/step_*"))


def spoil_teacher(monkeypatch, first_step, spoil):
    """From that step on, for every batch: also for those on which the guard scores the weights."""
    now, attempt, readout = [0], TrainingStep.forward_backward, LiveTeacher.output

    def noting(step, *args):
        now[0] = step.number
        return attempt(step, *args)

    def spoiled(*args):
        found = readout(*args)
        if now[0] >= first_step:
            spoil(found.hidden)
        return found

    monkeypatch.setattr(TrainingStep, "forward_backward", noting)
    monkeypatch.setattr(LiveTeacher, "output", spoiled)


@pytest.mark.soak
def test_five_odd_rows_cost_only_themselves(run, capsys):
    data = run.data([*prose(20), *[ODD_ROW] * 5, *prose(2)])
    output = run(data, *IN_ORDER)
    assert (skipped(output), rollbacks(output)) == ([21, 22, 23, 24, 25], [])
    assert "The model holds 22 updates from 27 steps: 0 lost, 5 skipped" in capsys.readouterr().out
    with skipping(skipped(output)):
        assert_same_weights(output, run(data, *IN_ORDER))


def test_a_lasting_change_of_data_becomes_the_new_normal(run, capsys):
    output = run(run.data([*prose(20), *[ODD_ROW] * 40, *prose(2)]), *IN_ORDER, "save_every_n_steps=10")
    assert (skipped(output), rollbacks(output)) == ([21, 22, 23, 24, 25], [])
    assert output.steps[59]["loss"] < output.steps[25]["loss"]
    assert "the data has changed" in capsys.readouterr().out


@pytest.mark.parametrize(("duration", "num_skipped"), [(8, 8), (100, 15)])
def test_gradient_spikes_on_every_batch_are_skipped_for_longer_but_not_for_good(run, duration, num_skipped):
    output = run(*IN_ORDER, run.data(prose(28)), inject("spike", step=12, steps=duration))
    assert skipped(output) == list(range(12, 12 + num_skipped))


def test_spikes_that_keep_coming_between_healthy_steps_become_normal_too(run):
    rows = [*prose(8), *[row for one in prose(8) for row in (*prose(3), one, ODD_ROW)]]
    output = run(run.data(rows), *IN_ORDER, "guard={spike_window: 12, rollback_after: 3}")
    assert skipped(output) == [13, 18, 23]


@pytest.mark.parametrize(
    "spoil", [lambda x: x.fill_(math.nan), lambda x: x.mul_(-3)], ids=["NaN", "nonsense"]
)
def test_a_teacher_that_fails_in_the_last_steps_costs_only_those(run, monkeypatch, spoil):
    data = run.data(prose(18))
    clean = run(data, *IN_ORDER, "max_steps=12", "optimizer.lr=1e-4")
    spoil_teacher(monkeypatch, 13, spoil)
    output = run(data, *IN_ORDER, "optimizer.lr=1e-4")
    assert (skipped(output), rollbacks(output)) == (list(range(13, 19)), [])
    assert_same_weights(output, clean)


def test_a_stop_saves_the_healthy_weights_and_the_run_goes_on_from_it(run):
    settings = (run.data(prose(16)), *IN_ORDER, "guard={rollback_after: 2, max_rollbacks: 1}")
    fault = inject("teacher_nan", step=6, steps=6)
    with pytest.raises(UserError, match=r"(?s)at step 9: 4 steps in a row.*go on from .*step_9"):
        run(*settings, fault, into="run")
    output = run(*settings, fault, RESUME, into="run")
    with skipping(range(6, 12)):
        assert_same_weights(output, run(*settings))


@pytest.mark.slow
@pytest.mark.parametrize("save_every", [1, 500])
def test_a_slow_divergence_is_rolled_back_to_weights_that_are_shown_to_be_good(run, monkeypatch, save_every):
    monkeypatch.setattr("tt_ext.guard.injection._DRIFT", 0.002)
    fault = inject("slow_divergence", step=5, steps=36)
    # The student starts as the teacher, so the first drift is a gradient spike. That must soon count as normal.
    settings = (f"save_every_n_steps={save_every}", "optimizer.lr=1e-5", "guard.rollback_after=2")
    with pytest.raises(UserError, match="training made the student worse"):  # The drift lasts to the end.
        run(run.data(prose(40)), *IN_ORDER, fault, *settings, into="run")
    output = Output(run.root / "run")
    first = next(line for line in output.steps if "rolled_back_to" in line)
    assert output.incident(first["step"])["fault"] == "rising loss"
    assert output.incident(first["step"])["cause"] == "weights"
    assert first["rolled_back_to"] >= 4 or save_every > 1
    assert output.steps[first["step"]]["loss"] < output.steps[0]["loss"] + 0.3 < first["loss"]
    assert outcome(output)["lost_updates"] >= first["step"] - 1 - first["rolled_back_to"] > 0


def test_a_blow_up_at_the_second_step_is_flagged(run):
    with pytest.raises(UserError, match="no step's update was kept"):
        run(run.data(prose(6)), *IN_ORDER, "optimizer.lr=3", into="run")
    output = Output(run.root / "run")
    assert output.incident(2)["fault"] == "loss spike"
    assert rollbacks(output) == [0]


def test_a_last_update_that_ruins_the_weights_is_not_exported(run):
    settings = (run.data(prose(5)), *IN_ORDER, "save_every_n_steps=2")
    with pytest.MonkeyPatch.context() as patch:
        rates = iter([5e-4] * 4 + [3.0])
        update = torch.optim.AdamW.step

        def at_rate(optimizer):
            optimizer.param_groups[0]["lr"] = next(rates, 0.0)
            update(optimizer)

        patch.setattr(torch.optim.AdamW, "step", at_rate)
        output = run(*settings)
    assert rollbacks(output) == [4]
    assert_same_weights(output, run(*settings, "max_steps=4"))


@pytest.mark.slow
def test_a_rate_that_warms_up_too_far_is_caught_and_the_best_checkpoint_survives(run, capsys):
    schedule = "{_component_: torchtune.training.get_cosine_schedule_with_warmup, num_warmup_steps: 100}"
    data = run.data(prose(100))
    settings = (data, f"val_{run.data(PROSE, 'held.jsonl')}", *IN_ORDER, f"lr_scheduler={schedule}")
    with pytest.raises(UserError, match=r"(?s)max_rollbacks=3 is spent.*Lower optimizer.lr"):
        run(*settings, "optimizer.lr=1", "run_val_every_n_steps=2", "keep_last_n_checkpoints=1", into="run")
    output = Output(run.root / "run")
    assert len(output.steps) < 50
    best = min(output.validations[1:], key=lambda line: line["val_loss"])
    assert outcome(output)["best_step"] in checkpoints(output)
    assert output.validations[outcome(output)["best_step"] // 2]["val_loss"] == best["val_loss"]
    assert "lost in 4 rollback(s)" in capsys.readouterr().out


def test_signals_during_a_streak_of_bad_steps_leave_a_good_checkpoint(run):
    settings = (run.data(prose(12)), *IN_ORDER, "save_every_n_steps=4", "keep_last_n_checkpoints=1")
    with pytest.raises(Stopped), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "tt_ext.training.trainer.Trainer._poll", lambda self: (15 * (self.state.step == 5), False, False)
        )
        run(*settings, inject("divergence", step=5), into="run")
    for step in (6, 7):
        with pytest.raises(Stopped):
            run(*settings, inject("signal", step=step), RESUME, into="run")
    assert checkpoints(Output(run.root / "run")) == [4, 7]
    assert rollbacks(run(*settings, RESUME, into="run")) == [4]


@pytest.mark.slow
def test_by_default_a_rate_of_skips_stops_a_run_and_their_total_does_not(run, monkeypatch):
    attempt = TrainingStep.forward_backward
    monkeypatch.setattr("tt_ext.guard.incidents.IncidentWriter.write", lambda *_: None)

    def failing_unless(is_healthy):
        def patched(step, *args):
            metrics = attempt(step, *args) if is_healthy(step.number) else None
            step.local_terms = {"class_loss": torch.zeros(())}
            return metrics or StepMetrics(
                math.nan, {"class_loss": math.nan, "kd_loss": math.nan}, math.nan, 1
            )

        monkeypatch.setattr(TrainingStep, "forward_backward", patched)

    settings = (run.data(prose(210)), *IN_ORDER, "guard.retry=False", "guard.spike_window=8")
    failing_unless(lambda step: step % 2)
    assert len(skipped(run(*settings))) == 105
    with pytest.raises(UserError, match="max_skipped_steps=10 steps"):
        run(*settings, "guard.max_skipped_steps=10")
    failing_unless(lambda step: step % 3 == 1)
    with pytest.raises(UserError, match="5 of the last 8 steps were skipped"):
        run(*settings)


def test_forgetting_is_no_divergence(run):
    """The last rows are ones that the initial student knew, and has forgotten since."""
    sums = [chat(f"{a}+{b}?", str(a + b)) for a in range(3) for b in range(3)]
    data = run.data([*(sums * 5)[:44], *prose(5)])
    settings = (data, *IN_ORDER, "kd_ratio=0", "optimizer.lr=0.004", "save_every_n_steps=20")
    output = run(*settings)
    assert output.steps[44]["loss"] > 1 + output.steps[43]["loss"]
    assert rollbacks(output) == []
    assert outcome(output)["lost_updates"] == 0


@pytest.mark.soak
def test_a_late_divergence_that_stays_below_the_initial_loss(toys, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tt_ext.guard.injection._DRIFT", 0.02)
    run = Runner(toys, tmp_path)
    settings = (
        run.data(PROSE),
        ALL_WEIGHTS,
        "kd_ratio=0",
        "optimizer.lr=0.02",
        "batch_size=2",
        "max_steps=68",
    )
    assert rollbacks(run(*settings, inject("slow_divergence", 66, 3))) == [64]
    # With no checkpoint to go back to, it says so.
    output = run(*settings, inject("slow_divergence", 66, 3), "save_every_n_steps=null")
    assert rollbacks(output) == []
    assert "The run ended worse than its best" in capsys.readouterr().out


def test_a_teacher_that_fails_below_the_spike_limit_is_not_imitated(run, monkeypatch):
    data = run.data(prose(18))
    clean = run(data, *IN_ORDER, "max_steps=12", "optimizer.lr=1e-4", "kd_ratio=0.1")
    spoil_teacher(monkeypatch, 13, lambda x: x.zero_())
    output = run(data, *IN_ORDER, "optimizer.lr=1e-4", "kd_ratio=0.1", "guard.spike_factor=1000")
    assert "The teacher has failed" in output.incident(13)["verdict"]
    assert_same_weights(output, clean)


def test_a_teacher_that_fails_in_the_last_validation_is_named(run, monkeypatch, capsys):
    spoil_teacher(monkeypatch, 3, lambda x: x.fill_(math.nan))
    run(run.data(prose(4)), "val_data=0.25", *IN_ORDER)
    said = capsys.readouterr().out
    assert "The teacher gave NaN or infinity in the last validation" in said
    assert "optimizer.lr" not in said


def test_after_a_change_of_teacher_validation_starts_from_a_new_baseline(run, toys, capsys):
    data = run.data(PROSE)
    settings = (data, f"val_{data}", ALL_WEIGHTS, "kd_ratio=1", RESUME)
    run(*settings, into="run")
    output = run(*settings, f"teacher={toys.teacher}", "max_steps=12", "optimizer.lr=0.01", into="run")
    assert [line["step"] for line in output.validations] == [0, 2, 2, 12]
    assert "The student ended worse on the validation labels" in capsys.readouterr().out


def on_batches(*losses, largest_weight=0.0):
    return Score([Losses(*(x if isinstance(x, tuple) else (x, x))) for x in losses], largest_weight)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (on_batches(1, 1, 1), None),
        (on_batches(4, 4, 4), 20),
        (on_batches(4, 4, 1), 20),
        (on_batches(4, 1, 1), None),  # worse on a minority
        (on_batches(4, 4, 0), None),  # It has learned the last batch, and forgotten the others.
        (on_batches(math.nan, 1, 1), 20),
        (on_batches(1, 1, 1, largest_weight=1e30), 20),
        (on_batches(*[(1, 4)] * 3), None),  # Distillation has raised the class loss alone.
        (on_batches(*[(4, 1)] * 3), None),  # The teacher has raised the total alone.
    ],
)
def test_the_rollback_target_is_the_newest_weights_that_score_well(current, expected):
    earlier = {step: on_batches(x, x, x) for step, x in {0: 2, 10: 1, 20: 1.1, 30: 3, 40: math.nan}.items()}
    assert rollback_target(current, earlier, 10.0) == expected


def test_reference_steps_stay_few_and_cover_the_run():
    references = ReferenceSteps()
    for number in range(1000):
        references.add(ReferenceStep(Cursor(steps=number), None))
    assert [step.cursor.steps for step in references.all()] == [*range(0, 1000, 128), 998, 999]

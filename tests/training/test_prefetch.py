"""Preparing steps ahead changes no result, and a failure ends the run at its own step."""

import itertools
import threading

import pytest
from support.runs import Output, assert_same_weights, inject

from tt_ext.data.loader import DataLoader
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.live import LiveTeacher
from tt_ext.training import prefetch, step

SAMPLING = "on_policy={fraction: 0.5, max_new_tokens: 4}"


def test_results_are_those_of_preparing_each_step_at_its_turn(run, monkeypatch):
    settings = ("max_steps=6", SAMPLING, inject("divergence", step=3), "guard.rollback_after=1")
    threads, build = [], step.host_batches
    monkeypatch.setattr(LiveTeacher, "lookahead", 3)
    monkeypatch.setattr(
        prefetch, "host_batches", lambda *args: threads.append(threading.current_thread()) or build(*args)
    )
    ahead = run(*settings)
    assert len(threads) == 3
    assert threading.main_thread() not in threads
    assert any(target is not None for target in ahead.column("rolled_back_to"))

    monkeypatch.setattr(prefetch.StepPrefetcher, "take", prefetch.StepPrefetcher._start)
    plain = run(*settings)
    assert ahead.column("loss") == plain.column("loss")
    assert_same_weights(ahead, plain)


@pytest.mark.parametrize("where", ["thread", "loader"])
def test_an_error_surfaces_at_its_own_step(run, monkeypatch, where):
    calls, build, take = itertools.count(1), step.host_batches, DataLoader.take

    def failing_build(*args):
        if next(calls) == 3:
            raise OSError("the third step's data")
        return build(*args)

    def failing_take(self, cursor):
        if cursor.steps == 2:
            raise OSError("the third step's data")
        return take(self, cursor)

    if where == "thread":
        monkeypatch.setattr(prefetch, "host_batches", failing_build)
    else:
        monkeypatch.setattr(DataLoader, "take", failing_take)
    with pytest.raises(OSError, match="third step"):
        run("max_steps=4", into="out")
    assert Output(run.root / "out").column("step") == [1, 2]


def test_the_teacher_is_asked_ahead_and_released_after(run, monkeypatch):
    calls = []
    monkeypatch.setattr(LiveTeacher, "lookahead", 2)
    for name in ("prefetch", "wait", "release"):
        monkeypatch.setattr(
            LiveTeacher, name, lambda _, key, *rest, name=name: calls.append(f"{name[0]}{key}")
        )
    run("max_steps=4", SAMPLING, "guard.enabled=False")
    # Steps 2 and 4 are on-policy, so their documents are known only at their turn.
    assert " ".join(calls[:12]) == "p1 p3 w1 r1 p2 w2 r2 w3 r3 p4 w4 r4"
    # The rest is for the comparison of checkpoints.
    assert sorted(x[1:] for x in calls if x[0] == "p") == sorted(x[1:] for x in calls if x[0] == "r")


@pytest.mark.parametrize("during", ["step", "validation"])
def test_a_teacher_that_goes_away_leaves_a_checkpoint_that_resumes_exactly(run, monkeypatch, during):
    settings, waited = ("max_steps=4", "val_data=0.05", "run_val_every_n_steps=2"), []

    def wait(_self, key, _should_stop):
        is_down = 2 in waited and (key == 3 or during == "validation")
        waited.append(key)
        if is_down:
            raise TeacherUnavailable("The server is down.")

    with monkeypatch.context() as patch:
        patch.setattr(LiveTeacher, "lookahead", 1)
        patch.setattr(LiveTeacher, "wait", wait)
        with pytest.raises(TeacherUnavailable, match=r"(?s)server is down.*after step 2.*checkpoints/step_2"):
            run(*settings, into="out")
    resumed, straight = run(*settings, "resume_from_checkpoint=True", into="out"), run(*settings)
    assert_same_weights(resumed, straight)
    assert resumed.validations == straight.validations

"""`tt_ext.api`, as a script or a notebook uses it."""

import gc
import json
import logging
import random
import shutil
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
from support import two_rank_api
from support.processes import TORCHRUN, execute
from support.runs import CONFIG, Output, assert_same_weights, demo_chats, weights_in, write_lines

import tt_ext.training
from tt_ext import api
from tt_ext.errors import UserError
from tt_ext.runtime.monitor import STOP_SIGNALS
from tt_ext.training.trainer import Trainer

ROWS, HELD_OUT = demo_chats()[:12], demo_chats()[12:15]
RESUME = {"resume_from_checkpoint": True}


@pytest.fixture
def settings(toys, tmp_path):
    def of(name="run", **others):
        models = {"student": toys.student, "teacher": toys.teacher, "output_dir": tmp_path / name}
        return (
            models | {"data": ROWS, "val_data": None, "max_steps": 2, "generate.max_new_tokens": 4} | others
        )

    return of


class Calls:
    """Records its calls, and does `action` after that step."""

    def __init__(self, step=None, action=None):
        self.lines, self.step, self.action = [], step, action

    def on_step(self, metrics):
        self.lines.append(metrics)
        if metrics["step"] == self.step:
            self.action()

    def on_validation(self, metrics):
        self.lines.append(metrics)


def raising(error):
    return mock.Mock(side_effect=error)


def test_the_earlier_names_are_the_same():
    assert (tt_ext.training.distill, tt_ext.training.DistillResult) == (api.distill, api.DistillResult)


def test_rows_in_memory_train_as_a_file_does(run, settings):
    expected = run(run.data(ROWS), f"val_data={write_lines(run.root / 'held.jsonl', HELD_OUT)}")
    asked = [{"q": row["messages"][:-1], "a": row["messages"][-1:]} for row in HELD_OUT]
    block = {"source": asked, "columns": {"prompt": "q", "completion": "a"}}
    variants = [
        {"val_data": datasets.Dataset.from_list(HELD_OUT)},
        {"data": datasets.Dataset.from_list(ROWS).with_format("numpy"), "val_data": block},
        {"dataset": [ROWS], "val_data": HELD_OUT},
    ]
    for number, variant in enumerate(variants):
        output = Output(api.distill(CONFIG, settings(str(number), **variant)).output_dir)
        assert_same_weights(output, expected)
        assert output.validations == expected.validations
        assert len((output.folder / "run.json").read_text()) < 20_000


def test_a_val_data_block_from_the_command_line(run):
    rows = [{"frage": "Why?", "antwort": "Because."}]
    file = f"val_data={write_lines(run.root / 'held.jsonl', rows)}"
    with pytest.raises(UserError, match=r"val_data\.columns\.prompt=MY_QUESTION"):
        run(file)
    with pytest.raises(UserError, match=r"'val_data\.colums'.*Did you mean 'columns'"):
        run(file, "val_data.colums.prompt=frage")
    output = run(file, "val_data.columns.prompt=frage", "val_data.columns.completion=antwort", into="run")
    assert len(output.validations) == 2


@pytest.mark.slow
def test_the_workflow_on_rows_in_memory(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("TT_EXT_CACHE", str(tmp_path / "tt_ext_cache"))
    given = settings(val_data={"source": HELD_OUT}, teacher_cache=tmp_path / "cache")
    assert api.cache_teacher(CONFIG, given) == api.CacheResult({"teacher": tmp_path / "cache"}, 15)
    api.distill(CONFIG, given)
    with pytest.raises(UserError, match="the data has changed"):
        api.distill(CONFIG, given | RESUME | {"data": ROWS[::-1]})
    shutil.rmtree(tmp_path / "tt_ext_cache")
    with pytest.raises(UserError, match="given from Python"):
        api.evaluate(CONFIG, {"output_dir": tmp_path / "run"})
    result = api.distill(CONFIG, given | RESUME | {"max_steps": 3})
    assert result.metrics["step"] == 3

    def turns(*, row, **_):
        return len(row["messages"])

    scoring = {"output_dir": tmp_path / "run", "generate.max_new_tokens": 4, "evaluate.metrics": [turns]}
    expected = sum(len(row["messages"]) for row in HELD_OUT) / 3
    means = api.evaluate(CONFIG, scoring | {"evaluate.checkpoint": "best"}).means
    assert [each["turns"] for each in means.values() if "turns" in each] == pytest.approx([expected] * 3)

    assert api.export(CONFIG, given, to=tmp_path / "a") == api.ExportResult(tmp_path / "a", 3)
    torch.testing.assert_close(weights_in(tmp_path / "a"), weights_in(result.model_dir))
    assert api.export(result.output_dir, {"export_dtype": "fp16"}, to=tmp_path / "b", step=2).step == 2
    assert {x.dtype for x in weights_in(tmp_path / "b").values()} == {torch.float16}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data has no rows"),
        (["Why?"], "data, row 1 is a str"),
        ([ROWS[0], {"prompt": object()}], "data, row 2: it holds a object"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "has the splits train"),
        (iter(ROWS), "a list of dicts"),
    ],
)
def test_bad_rows_are_refused(settings, data, message):
    with pytest.raises(UserError, match=message):
        api.distill(CONFIG, settings(data=data))


def test_callbacks_get_each_line_and_can_end_the_run(settings):
    calls = Calls(2, raising(api.StopTraining))
    result = api.distill(CONFIG, settings(val_data=HELD_OUT, max_steps=4), callbacks=[calls])
    assert calls.lines == [json.loads(x) for x in (result.output_dir / "metrics.jsonl").open()]
    assert [line["step"] for line in calls.lines] == [0, 1, 2, 2]
    assert result.stopped_early and result.model_dir.is_dir()
    resumed = api.distill(CONFIG, settings(val_data=HELD_OUT, max_steps=4) | RESUME)
    whole = api.distill(CONFIG, settings("whole", val_data=HELD_OUT, max_steps=4))
    assert_same_weights(Output(resumed.output_dir), Output(whole.output_dir))


@pytest.mark.parametrize("error", [KeyError("los"), SystemExit(3)])
def test_an_error_in_a_callback_loses_no_training(settings, tmp_path, error):
    with pytest.raises(UserError, match=r"(?s)Calls\.on_step raised.*step_2") as raised:
        api.distill(CONFIG, settings(max_steps=4), callbacks=[Calls(2, raising(error))])
    assert raised.value.__cause__ is error
    assert (tmp_path / "run/checkpoints/step_2").is_dir()


@pytest.mark.parametrize("callbacks", [Calls(), [Calls], [print]])
def test_what_is_no_callback_is_refused(settings, callbacks):
    with pytest.raises(UserError, match="callbacks"):
        api.distill(CONFIG, settings(), callbacks=callbacks)


def interrupt(times):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (lambda: None, None),
        (lambda: 1 / 0, UserError),
        (lambda: interrupt(1), UserError),
        (lambda: interrupt(2), KeyboardInterrupt),
    ],
)
def test_the_process_is_left_as_it_was(settings, action, raised):
    def state():
        return (
            [signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGVTALRM)],
            (logging.root.level, list(logging.root.handlers), list(logging.getLogger("tt_ext").handlers)),
            (torch.get_rng_state().tolist(), random.getstate(), torch.get_deterministic_debug_mode()),
            torch.distributed.is_initialized(),
        )

    def train(trainer, hooks, real=Trainer.train):
        models.extend(weakref.ref(model.root) for model in trainer.run.models.values())
        real(trainer, hooks)

    before, models, kept = state(), [], None
    gc.disable()
    try:
        with mock.patch.object(Trainer, "train", train):
            api.distill(CONFIG, settings(cudnn_deterministic_mode="warn"), callbacks=[Calls(1, action)])
    except (UserError, KeyboardInterrupt) as error:
        kept = error  # as a notebook does
    finally:
        gc.enable()
    assert isinstance(kept, raised or type(None))
    assert [model() for model in models] == [None, None]
    assert state() == before


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_hang_raises(settings, in_thread):
    def stuck(*_):
        while True:
            time.sleep(0.01 if in_thread else 600)

    def call():
        with (
            pytest.raises(UserError, match="hangs: no progress in"),
            mock.patch("tt_ext.guard.policy.Guard.run", stuck),
        ):
            api.distill(CONFIG, settings(hang_timeout_minutes=0.005))
        return api.distill(CONFIG, settings(hang_timeout_minutes=30) | RESUME).model_dir

    with ThreadPoolExecutor() as pool:
        assert Path(pool.submit(call).result() if in_thread else call()).is_dir()
    assert not [thread for thread in threading.enumerate() if "watchdog" in thread.name]


@pytest.mark.soak
def test_two_ranks_agree_and_call_again_after_an_error(toys, tmp_path):
    """It has its own launch, since the shared one keeps a process group open."""
    execute(
        [*TORCHRUN, "--nproc_per_node=2", "-m", "support.two_rank_api", toys.student, toys.teacher, tmp_path]
    )
    first, second = (json.loads((tmp_path / f"rank_{rank}.json").read_text()) for rank in (0, 1))
    alone = api.distill(CONFIG, two_rank_api.settings(toys.student, toys.teacher, tmp_path / "alone"))
    assert first == second
    assert "Fails.on_step raised" in first[0] and "holds an earlier run" in first[2]
    assert [first[1], *first[3:]] == [False, False, True, alone.metrics["val_length"], False, [0, 1, 2]]
    assert len(Output(tmp_path / "run").steps) == 3

"""`metric_for_best_model` and `early_stopping_patience`."""

import json
import shutil
import signal
from unittest import mock

import pytest
import torch
from sacrebleu.metrics import CHRF
from support.answers import MAX_NEW_TOKENS, greedy
from support.runs import CONFIG, Output, assert_same_weights, chat, demo_chats, weights_in

from tt_ext import api
from tt_ext.answers.answering import Answerer
from tt_ext.errors import UserError
from tt_ext.teacher.live import LiveTeacher

HELD_OUT = [chat("Name a colour.", "It is a red one."), chat("What is the sea?", "The sea is the water.")]
RESUME = {"resume_from_checkpoint": True}


@pytest.fixture
def train(toys, tmp_path):
    def train(name="run", callbacks=(), **others):
        settings = {"student": toys.student, "teacher": toys.teacher, "output_dir": tmp_path / name}
        settings |= {"data": demo_chats(12), "val_data": HELD_OUT, "max_steps": 6, "run_val_every_n_steps": 1}
        settings |= {
            "generate.max_new_tokens": MAX_NEW_TOKENS,
            "export_dtype": "fp32",
            "tokenizer.max_seq_len": 256,
        }
        return api.distill(CONFIG, settings | others, callbacks=callbacks)

    return train


class Scripted:
    """A metric with a given value for each step, which it learns as a callback."""

    __name__ = "scripted"

    def __init__(self, *values, step=0):
        self.values, self.step = values, step

    def on_step(self, metrics):
        self.step = metrics["step"]

    def __call__(self, **_):
        return 1 * self.values[self.step]

    @property
    def settings(self):
        return {"metric_for_best_model": self, "callbacks": [self]}


@pytest.mark.slow
def test_the_best_is_kept_and_exported_and_training_is_not_disturbed(train, tmp_path):
    dropout = {"model.lora_dropout": 0.2}
    plain = train("plain", keep_last_n_checkpoints=None, save_every_n_steps=1, **dropout)
    result = train(**Scripted(9, 1, 5, 2, 4, 3, 0).settings, keep_last_n_checkpoints=1, **dropout)
    output = Output(result.output_dir)
    assert output.column("loss") == Output(plain.output_dir).column("loss")
    assert [line["val_scripted"] for line in output.validations] == [9, 1, 5, 2, 4, 3, 0]
    assert (result.metrics["step"], result.metrics["val_scripted"], result.stopped_early) == (2, 5, False)
    api.export(plain.output_dir, to=tmp_path / "second", step=2)
    torch.testing.assert_close(output.weights, weights_in(tmp_path / "second"), atol=0, rtol=0)
    assert api.export(result.output_dir, to=tmp_path / "best", step="best").step == 2


@pytest.mark.slow
def test_early_stopping_survives_a_failing_metric_and_resumes(train, tmp_path):
    values, patience = (0, 1, 3, 3, 2, 9, 9), {"early_stopping_patience": 2}
    whole = train("whole", **Scripted(*values).settings, **patience)
    assert whole.stopped_early and len(Output(whole.output_dir).steps) == 4

    with pytest.raises(UserError, match=r"(?s)scripted raised IndexError.*row 1.*step_3"):
        train(**Scripted(*values[:3]).settings, **patience)
    with pytest.raises(UserError, match="Pass that function"):
        train(**RESUME)
    for step in (3, 4):  # The second finds the run finished.
        resumed = train(**Scripted(*values, step=step).settings, **RESUME)
        assert Output(resumed.output_dir).validations == Output(whole.output_dir).validations
        assert_same_weights(Output(resumed.output_dir), Output(whole.output_dir))
    assert not list(resumed.output_dir.glob("final_*"))
    longer = train(**Scripted(*values, step=4).settings, **RESUME, early_stopping_patience=None)
    assert longer.metrics["val_scripted"] == 9


def test_a_loss_term_in_either_direction(train):
    result = train(metric_for_best_model="eval_kd_loss", greater_is_better=True, max_steps=3)
    worst = max(Output(result.output_dir).validations[1:], key=lambda line: line["val_kd_loss"])
    assert result.metrics["step"] == worst["step"] != 3


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["another", "the student's base", "an adapter on a shared base"])
def test_chrf_to_the_teacher_equals_transformers(train, toys, tmp_path, teacher):
    source, oracle, others = toys.teacher, toys.teacher, {"optimizer.lr": 0.02, "max_steps": 2}
    if teacher == "the student's base":
        source = oracle = toys.student
    elif teacher != "another":
        adapted = train("adapted", student=toys.teacher, teacher=toys.student, val_data=None, **others)
        source, oracle = adapted.adapter_dir, adapted.model_dir
        rows = [row | {"teacher_id": "base"} for row in demo_chats(6)] + demo_chats(12)[6:]
        others |= {"teachers.base": toys.teacher, "data": rows}
    seen = []

    def chrf(*, completion, teacher_completion, **_):
        seen.append((completion, teacher_completion))
        return CHRF().sentence_score(completion, [teacher_completion]).score

    result = train(teacher=source, metric_for_best_model=chrf, **others)
    prompts, step = [row["messages"][:1] for row in HELD_OUT], result.metrics["step"]
    expected = [
        (a.content, b.content)
        for a, b in zip(greedy(result.model_dir, prompts), greedy(oracle, prompts), strict=True)
    ]
    assert seen[2 * step : 2 * step + 2] == expected
    if teacher == "another":
        with mock.patch.object(
            LiveTeacher, "generator", autospec=True, side_effect=LiveTeacher.generator
        ) as spy:
            built_in = train("built_in", metric_for_best_model="chrf_teacher", **others)
            train("no_teacher", metric_for_best_model="val_chrf_reference", max_steps=1)
        assert built_in.metrics["val_chrf_teacher"] == result.metrics["val_chrf"]
        assert spy.call_count == 1


def test_a_signal_ends_the_answering_and_the_resume_validates_again(train):
    class Interrupts:
        def on_step(self, metrics):
            patch.start()

    def answer(*arguments, real=Answerer.answer):
        signal.raise_signal(signal.SIGINT)
        yield from real(*arguments)

    patch, settings = (
        mock.patch.object(Answerer, "answer", answer),
        {"metric_for_best_model": "stop_rate", "max_steps": 2},
    )
    try:
        with pytest.raises(UserError, match="Stopped after step 1"):
            train(callbacks=[Interrupts()], **settings)
    finally:
        patch.stop()
    validations = Output(train(**settings, **RESUME).output_dir).validations
    assert [line["step"] for line in validations if line["val_stop_rate"] is not None] == [0, 1, 2]


def test_a_killed_run_knows_its_best(train, tmp_path):
    folder = train(**Scripted(0, 5, 1, 2).settings, max_steps=3).output_dir
    record = json.loads((folder / "run.json").read_text())
    del record["outcome"]
    (folder / "run.json").write_text(json.dumps(record))
    shutil.rmtree(folder / "final")
    assert api.export(folder, to=tmp_path / "best", step="best").step == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"early_stopping_patience": 1, "val_data": None}, "needs held-out data"),
        ({"metric_for_best_model": "loss", "run_val_every_n_steps": None}, "Set run_val_every_n_steps"),
        ({"greater_is_better": True}, "no effect"),
        ({"metric_for_best_model": "chrf"}, "no built-in metric"),
        ({"metric_for_best_model": "exact_match"}, "needs answer_pattern"),
        ({"metric_for_best_model": "chrf_teacher", "teacher_cache": "cache"}, "cannot answer"),
        ({"metric_for_best_model": "json_valid"}, "applies to no held-out row"),
        ({"metric_for_best_model": "kd_loss/math"}, "gives only"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(train, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(**settings)
    assert not list(tmp_path.glob("run/checkpoints/step_*"))

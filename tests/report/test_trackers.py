"""`report_to`, read back from the files that the real libraries write."""

import json
import shutil
import struct
import sys
from unittest import mock

import pytest

from tt_ext.errors import UserError

RESUME = "resume_from_checkpoint=True"


@pytest.fixture(autouse=True)
def _no_charts(monkeypatch):
    monkeypatch.setattr("tt_ext.report.charts.CHARTS", ())


def crashed_and_resumed(run, *overrides):
    """Step 3 is made twice."""
    output = run("max_steps=3", "save_every_n_steps=2", "val_data=0.1", *overrides, into="run")
    shutil.rmtree(output.folder / "checkpoints/step_3")
    return run("max_steps=4", "val_data=0.1", RESUME, *overrides[1:], into="run")


def test_tensorboard_shows_each_step_once(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = crashed_and_resumed(run, "report_to=tensorboard")
    events = EventAccumulator(str(output.folder / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(output.column("loss"))
    assert [event.step for event in events.Scalars("val_loss")] == [0, 4]


def wandb_records(file):
    """The file is a LevelDB log: a header of 7 bytes, and records that are split to fit blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


@pytest.mark.slow
def test_wandb_goes_on_in_one_run_and_gets_no_secret(run, monkeypatch):
    import wandb

    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WORDS": "hush-1"}
    environment |= {f"WANDB_{kind}_DIR": str(run.root / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["train.py", "teacher_prompt=hush-2"])
    secrets = "answer_pattern='${oc.env:WORDS}'", "teacher_prompt=hush-2"
    try:
        output = crashed_and_resumed(run, "report_to=[wandb]", *secrets)
    finally:
        wandb.teardown()
    files = sorted(output.folder.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2 and len({x.run.run_id for x in records if x.HasField("run")}) == 1
    rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in x.history.item} for x in records]
    assert {row["step"]: row["loss"] for row in rows if "loss" in row} == dict(
        enumerate(output.column("loss"), 1)
    )
    assert "kd_ratio" in str(records) and "hush-" not in str(records)
    assert not any(b"hush-" in file.read_bytes() for file in output.folder.glob("wandb/offline*/files/*"))


def test_a_failing_logger_ends_no_run(run, capsys):
    with mock.patch("torch.utils.tensorboard.SummaryWriter.add_scalar", side_effect=OSError("full")):
        assert run("report_to=tensorboard").weights
    assert capsys.readouterr().out.count("tensorboard failed") == 1


def test_a_missing_package_is_refused_before_the_models_are_looked_at(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        run("report_to=wandb", "student=/no/such/model")
    assert not (run("report_to=none").folder / "tensorboard").exists()

"""Runs and caches that each release made of data to which today's rules give other labels.

Both releases wrote them with config.yaml, by `kd_distributed` and `cache_teacher`. The last six rows have tool calls.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.runs import Output, read_lines, write_lines
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.training import distill
from tt_ext.training.cache_teacher import cache_teacher

FORMATS = Path(__file__).parent


@pytest.fixture(params=["c4edfc0", "b420e63"])
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / "relabelled", tmp_path / "stored"))
    for name in ("student", "teacher"):
        shutil.copytree(FORMATS / "v1" / name, name)
    return request.param


def trained(folder, *overrides):
    distill("config.yaml", [f"output_dir={folder}", *overrides])
    return Output(Path(folder))


def tensors_of(checkpoint):
    dcp_to_torch_save(checkpoint, "tensors.pt")
    return torch.load("tensors.pt")


def test_the_run_goes_on_from_its_state_on_todays_labels(release, capsys):
    folder = Path(release) / "run"
    before, record = tensors_of(folder / "checkpoints/step_2"), json.loads((folder / "run.json").read_text())
    output = trained(folder, "resume_from_checkpoint=True", "max_steps=3", "optimizer.lr=1e-30")
    assert "on today's labels" in capsys.readouterr().out
    after = tensors_of(folder / "checkpoints/step_3")
    for name, tensor in before.items():
        if name.startswith("model."):
            assert torch.equal(after[name], tensor), name
        elif name.endswith(".step"):
            assert after[name] == tensor + 1, name
    assert output.column("step") == [1, 2, 3]
    assert json.loads((folder / "checkpoints/step_3/state.json").read_text())["cursor"]["steps"] == 3
    tokens = [
        json.loads((run / "run.json").read_text())["data"]["tokens"]
        for run in (folder, trained("new").folder)
    ]
    assert tokens[0] == tokens[1] != record["data"]["tokens"]

    trained(folder, "resume_from_checkpoint=True", "max_steps=4")
    assert "on today's labels" not in capsys.readouterr().out


def test_other_data_is_still_refused(release):
    write_lines(Path("chats.jsonl"), read_lines("chats.jsonl")[:-1])
    with pytest.raises(UserError, match=r"the data has changed: it had .*student=OLD/adapter"):
        trained(f"{release}/run", "resume_from_checkpoint=True", "max_steps=3")


def test_the_cache_serves_the_unchanged_documents_and_gains_the_others(release):
    cache, whole_epoch = f"teacher_cache={release}/cache", ("max_steps=null", "optimizer.lr=1e-30")
    shards = {file: file.read_bytes() for file in Path(release).glob("cache/shard_*")}
    with pytest.raises(UserError, match=r"(?s)lacks 6 of 46 .*cache_teacher"):
        trained("refused", cache)
    cache_teacher(load_config("config.yaml", [cache]))
    assert all(file.read_bytes() == content for file, content in shards.items())
    live, cached = trained("live", *whole_epoch), trained("cached", cache, *whole_epoch)
    assert cached.column("kd_loss") == pytest.approx(live.column("kd_loss"), rel=1e-4)

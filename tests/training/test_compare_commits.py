import json

import pytest
import torch
from safetensors.torch import save_file

from tools import compare_commits

LINE = {"step": 1, "loss": 0.1, "router_loss": 0.5, "seconds": 3.0}


@pytest.mark.parametrize(
    ("change", "weight", "verdict"),
    [
        ({"seconds": 4.0, "new_loss": 1.0}, 0.0, "the same"),
        ({"loss": 0.10000000000000002}, 0.0, "DIFFERS: loss of step 1 was 0.1, and is 0.10000000000000002"),
        ({"router_loss": None}, 0.0, "DIFFERS: router_loss of step 1"),
        ({}, -0.0, "DIFFERS: the tensor final/w"),
    ],
)
def test_one_bit_is_a_difference_and_a_commit_is_trained_once(
    tmp_path, monkeypatch, capsys, change, weight, verdict
):
    launched = []

    def launch(commit, runs, _ranks):
        launched.append(commit)
        (tmp_path / "final").mkdir(exist_ok=True)
        (tmp_path / "metrics.jsonl").write_text(json.dumps(LINE if commit else LINE | change))
        save_file({"w": torch.tensor([0.0 if commit else weight])}, tmp_path / "final/model.safetensors")
        return dict.fromkeys(runs, compare_commits.read_result(tmp_path) | {"seconds": 0.01})

    monkeypatch.setattr(compare_commits, "launch", launch)
    monkeypatch.setattr(compare_commits, "git", lambda *_: b"abc\n")
    for _ in range(2):
        status = compare_commits.main(["old", "--only", "lora", "--ranks", "1", "--cache", str(tmp_path)])
        assert status == (verdict != "the same")
        assert verdict in capsys.readouterr().out
    assert launched == ["abc", None, None]

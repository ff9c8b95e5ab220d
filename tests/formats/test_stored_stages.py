"""What `tune run tt_ext/compress --config config.yaml` has stored in compress_v1, without its checkpoints."""

import shutil
from pathlib import Path

from support.runs import weights_in

from tt_ext import api


def test_no_finished_stage_is_run_again(tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.chdir(shutil.copytree(here / "compress_v1", tmp_path / "stored"))
    shutil.copytree(here / "v1/teacher", "teacher")
    shutil.copy(here / "v1/chats.jsonl", ".")
    stored = {file: file.stat().st_mtime_ns for file in Path("run").rglob("*.safetensors")}
    result = api.compress("config.yaml")
    assert {file: file.stat().st_mtime_ns for file in stored} == stored
    assert not list(Path("run").glob("*_earlier"))
    assert weights_in(result.model_dir).keys() == weights_in(Path("run/distill/final")).keys()
    assert list(result.models) == ["teacher", "pruned", "distilled"]

import json
from pathlib import Path

import pytest

from tt_ext import api
from tt_ext.guard.toys import DEMO_CHATS, write_toy


@pytest.fixture(scope="session")
def big(tmp_path_factory):
    """With widths that blocks of 32 divide, and room to lose some."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return write_toy(tmp_path_factory.mktemp("big") / "teacher", seed=1, **sizes)


class Compress:
    """`api.compress` of a user's own file, which notes the stages that take a step."""

    def __init__(self, teacher, root):
        self.folder, self.file = root / "out", root / "my.yaml"
        self.lines = {"teacher": str(teacher), "data": str(DEMO_CHATS), "output_dir": str(self.folder)}
        self.lines |= {"max_steps": 2, "tokenizer": {"max_seq_len": 256}, "generate": {"max_new_tokens": 3}}
        self.lines |= {"prune": {"samples": 8, "candidates": 1}, "seed": 0}
        self.steps = []

    def __call__(self, *overrides, callbacks=()):
        self.steps = []
        return api.compress(self.config, list(map(str, overrides)), callbacks=[self, *callbacks])

    @property
    def config(self):
        self.file.write_text(json.dumps(self.lines))
        return str(self.file)

    def on_step(self, metrics):
        self.steps.append(metrics["step"])

    def run_json(self, stage):
        return json.loads(Path(self.folder, stage, "run.json").read_text())


@pytest.fixture
def compress(big, tmp_path):
    return Compress(big, tmp_path)


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    if "plot" not in request.node.name:
        monkeypatch.setattr("tt_ext.report.charts.quality_against_size", lambda *_: None)

import shutil
from types import SimpleNamespace

import pytest
import torch
from support.runs import CONFIG, edit_json, edit_weights

from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.runtime.world import World
from tt_ext.teacher.served import pool
from tt_ext.teacher.served.served_teacher import ServedTeacher


@pytest.fixture
def serve(toys, monkeypatch):
    """Starts a stand-in from `support.servers`, on the toy teacher unless another folder is given."""
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.01)
    started = []

    def start(kind, folder=toys.teacher, **options):
        started.append(kind(folder, **options).start())
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def connect(toys):
    def connected(*servers, settings=(), needs_outputs=True):
        urls = f"teacher_url=[{','.join(server.url for server in servers)}]"
        teacher = ServedTeacher(
            blocks.teacher_config(load_config(CONFIG, toys.settings("unused", urls, *settings))),
            torch.float32,
        )
        teacher.connect(World(torch.device("cpu")), needs_outputs=needs_outputs)
        return teacher

    return connected


@pytest.fixture(scope="session")
def others(toys, tmp_path_factory):
    """Models with the teacher's shapes, which a server might run in its place."""
    root, draw = tmp_path_factory.mktemp("others"), torch.Generator().manual_seed(0)

    def changed(name, is_changed, change):
        folder = shutil.copytree(toys.teacher, root / name)
        edit_weights(folder, lambda w: w.update({k: change(x) for k, x in w.items() if is_changed(k)}))
        return folder

    def noise(size):
        return lambda x: x + size * x.std() * torch.randn(x.shape, generator=draw)

    def to_8_bits(x):
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() * step

    def swap_two_words(fields):
        vocab = fields["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit_json(shutil.copytree(toys.teacher, root / "vocabulary") / "tokenizer.json", swap_two_words)
    return SimpleNamespace(
        fine_tune=changed("fine_tune", lambda _: True, noise(0.03)),
        lora=changed("lora", lambda name: "proj" in name, noise(0.3)),
        head=changed("head", lambda name: "lm_head" in name, noise(2)),
        quantized=changed("teacher-Q8_0", lambda name: "norm" not in name, to_8_bits),
        half=changed("half/teacher", lambda _: True, torch.Tensor.bfloat16),
        vocabulary=root / "vocabulary",
        smaller=toys.student,
    )

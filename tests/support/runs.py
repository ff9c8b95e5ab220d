"""Toy runs in this process, and what they leave on disk."""

import itertools
import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tt_ext.config.loading import load_config
from tt_ext.guard.policy import Guard, Outcome
from tt_ext.guard.toys import DEMO_CHATS
from tt_ext.training import distill
from tt_ext.training.cache_teacher import cache_teacher

CONFIG = str(Path(__file__).with_name("toy.yaml"))
SHIPPED = "cpu_360M_to_135M"
# With these, one step subtracts exactly the gradient from the weights.
PLAIN_SGD = ("~optimizer", "optimizer=torch.optim.SGD", "optimizer.lr=1.0", "clip_grad_norm=null")
ALL_WEIGHTS = "model.lora_rank=null"


@dataclass(frozen=True)
class Toys:
    student: Path
    teacher: Path

    def settings(self, folder, *overrides):
        sources = [f"student={self.student}", f"teacher={self.teacher}"]
        limits = ["max_steps=2", "generate.max_new_tokens=8"]
        return [*sources, f"output_dir={folder}", "val_data=null", *limits, *map(str, overrides)]


@dataclass(frozen=True)
class Output:
    folder: Path

    @property
    def steps(self):
        return [line for line in read_lines(self.folder / "metrics.jsonl") if "loss" in line]

    @property
    def validations(self):
        return [line for line in read_lines(self.folder / "metrics.jsonl") if "val_loss" in line]

    def column(self, name):
        return [line.get(name) for line in self.steps]

    @property
    def weights(self):
        return weights_in(self.folder / "final")

    def incident(self, step):
        return json.loads((self.folder / f"incidents/step_{step}/incident.json").read_text())


class Runner:
    def __init__(self, toys, root):
        self.toys, self.root, self._numbers = toys, root, itertools.count()

    def __call__(self, *overrides, into=None, config=CONFIG):
        folder = self.root / (into or f"run_{next(self._numbers)}")
        distill(str(config), self.toys.settings(folder, *overrides))
        return Output(folder)

    def cache(self, *overrides, into="cache"):
        """Builds a teacher cache, and returns the override that uses it."""
        override = f"teacher_cache={self.root / into}"
        cache_teacher(load_config(CONFIG, self.toys.settings(self.root / "unused", override, *overrides)))
        return override

    def data(self, rows, name="rows.jsonl"):
        return f"data={write_lines(self.root / name, rows)}"


@dataclass(frozen=True)
class Touches:
    """Unpickling it creates the file."""

    file: Path

    def __reduce__(self):
        return open, (str(self.file), "w")


def inject(fault, step=1, steps=1, rank=0):
    return f"guard.inject={{fault: {fault}, step: {step}, steps: {steps}, rank: {rank}}}"


def chat(*texts):
    roles = itertools.cycle(("user", "assistant"))
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def demo_chats(count=None):
    return read_lines(DEMO_CHATS)[:count]


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def weights_in(folder):
    weights = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    assert weights, f"no weights in {folder}"
    return weights


def edit_weights(folder, change):
    weights = {name: x.clone() for name, x in weights_in(folder).items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def assert_same_weights(one, other, tolerance=0.0):
    def comparable(run):  # torch has no tolerance for fp8.
        return {name: x.float() if x.dtype == torch.float8_e4m3fn else x for name, x in run.weights.items()}

    torch.testing.assert_close(comparable(one), comparable(other), atol=tolerance, rtol=0)


@contextmanager
def skipping(steps):
    """Replaces the guard by one that skips exactly those steps: the oracle for a run that was disturbed."""

    def run(guard, step, _history):
        metrics = step.forward_backward(guard.mode)
        guard.stats.updates += step.number not in steps
        return Outcome(metrics, update=step.number not in steps)

    with (
        mock.patch.object(Guard, "run", run),
        mock.patch.object(Guard, "check_final_weights", lambda *_: None),
    ):
        yield

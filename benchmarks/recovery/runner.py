"""Runs trials and scores their students, once: each result is stored as it ends."""

import json
import multiprocessing
import tempfile
from pathlib import Path

import torch

from benchmarks.recovery import methods
from benchmarks.recovery.clock import Clock
from benchmarks.recovery.outcome import read_results
from benchmarks.recovery.tasks import load


class Runner:
    def __init__(self, task, seconds, file):
        self.task, self.seconds, self.file = task, seconds, file

    def score(self, trial, split):
        """That trial's scores on the split. `trial` may also be "teacher" or "student", which is the damaged model."""
        name = getattr(trial, "name", trial)
        if split not in read_results(self.file).get(name, {}):
            _in_child(lambda: self._measure(trial, name, split), name)
        return read_results(self.file)[name][split]

    def seconds_of(self, trial):
        return read_results(self.file)[trial.name]["seconds"]

    def store(self, name, **values):
        with self.file.open("a") as file:
            file.write(json.dumps({"name": name, **values}, separators=(",", ":")) + "\n")

    def _measure(self, trial, name, split):
        self.task.prepare()
        if isinstance(trial, str):
            self.store(name, **{split: self.task.score(load(getattr(self.task, trial)), split)})
            return
        kept, values = self.task.folder / "students" / name.replace(" ", ","), {}
        if kept.exists() and name in read_results(self.file):
            model = load(kept)
        else:
            clock = Clock(self.seconds * trial.share, trial.warmup, trial.decay, trial.min_updates)
            with tempfile.TemporaryDirectory(dir=self.task.folder) as scratch:
                model = getattr(methods, trial.method)(self.task, trial, clock, Path(scratch))
                model.save_pretrained(kept)
            values = {"seconds": round(clock.charged + clock.trained, 1), "charged": round(clock.charged, 1)}
            values["updates"] = clock.updates
        self.store(name, **values, **{split: self.task.score(model, split)})


def _in_child(work, name):
    """A fork gives each run fresh memory and fresh global state, and needs no new imports."""

    def on_one_thread():
        torch.set_num_threads(1)
        work()

    process = multiprocessing.get_context("fork").Process(target=on_one_thread)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{name} failed. What has ended is stored, and the same command goes on from there.")

"""Shallow models of real width, through `tune run`, on the null GPU. No value that it gives means anything."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from tools.null_gpu import runs
from tt_ext.config.loading import load_config
from tt_ext.planner.hardware import hardware_for
from tt_ext.planner.simulation import simulate

# The first layer has a graph of its own. The third would show a graph for each layer.
LAYERS = 3


@dataclass
class ShallowRun:
    folder: Path
    scratch: Path

    def __call__(self, name, *overrides, ranks=1, **options):
        settings = ["max_steps=4", f"sized_for.ranks={ranks}", *overrides]
        settings = runs.with_inputs(self.folder, name, settings, uneven=True, num_hidden_layers=LAYERS)
        self.config = load_config(name, settings)
        gpu = self.config.sized_for.gpu
        return runs.train(self.folder, self.scratch, name, settings, gpu=gpu, ranks=ranks, **options)

    def planned_peak(self):
        """Of the last run."""
        return simulate(self.config, hardware_for(self.config, self.config.sized_for.gpu)).peak


@pytest.fixture(scope="session")
def scratch(tmp_path_factory, worker_id):
    """xdist's workers share the driver and the compile caches, which start empty."""
    base = tmp_path_factory.getbasetemp()
    return (base if worker_id == "master" else base.parent) / "null_gpu"


@pytest.fixture
def shallow_run(tmp_path, scratch):
    yield ShallowRun(tmp_path, scratch)
    shutil.rmtree(tmp_path / "output", ignore_errors=True)  # Exports of real width take gigabytes.

"""Times the step of h100_8B_to_3B, with random weights. Nothing else may use the GPU or the cores meanwhile."""

import functools
import sys

import pytest
from support import full_size

from benchmarks import headline
from tt_ext.config.loading import load_config
from tt_ext.runtime.device import gpu_info
from tt_ext.runtime.world import World


class Timings:
    def __init__(self, folder, device):
        self.device, on_gpu = device, device.type == "cuda"
        sizes = {} if on_gpu else full_size.TINY
        self.overrides = [*headline.model_overrides(folder, **sizes), f"device={device.type}"]
        if not on_gpu:
            # Tracing takes seconds, so a rehearsal compiles only where compile is the choice that is timed.
            small = ("tokenizer.max_seq_len=128", "model.lora_rank=8", "gradient_accumulation_steps=1")
            self.overrides += [*small, "compile=False"]

    def config(self, *overrides):
        return load_config(headline.CONFIG, [*self.overrides, *overrides])

    def ours(self, *overrides, **options):
        full_size.free_memory(self.device)
        return full_size.time_ours(self.config(*overrides), World(self.device), **options)

    @functools.cached_property
    def shipped(self):
        """Timed for the first test that asks, so that each comparison is made on one machine."""
        return self.ours()


@pytest.fixture(scope="session")
def timings(tmp_path_factory, device):
    if (gpu := gpu_info(device)) and gpu.memory < 70 * 2**30:
        pytest.skip("needs an 80 GB GPU")
    return Timings(tmp_path_factory.mktemp("full_size"), device)


@pytest.fixture(autouse=True)
def _free_memory(device, _compiles_as_if_alone):
    for name in ("last_exc", "last_value", "last_traceback"):  # Those of a failed test hold its models.
        vars(sys).pop(name, None)
    full_size.free_memory(device)


@pytest.fixture
def record(timings, record_property):
    def record(figures, is_ours=True):
        """Writes the figures, and only then checks that they are of the same work."""
        record_property("figures", figures)  # They are kept even if the shipped step fails.
        shipped = timings.shipped
        record_property("figures", figures | {"speed": shipped["step_seconds"] / figures["step_seconds"]})
        if "class_loss" in figures:
            # A peer draws other random weights, and so agrees only roughly.
            tolerance = 0.02 if is_ours else 0.05
            assert figures["class_loss"] == pytest.approx(shipped["class_loss"], rel=tolerance)

    return record

"""On a GPU these tests are real. Under TRITON_INTERPRET=1 with none, they are a rehearsal at tiny sizes."""

import json
import os
from pathlib import Path

import pytest
import torch

from tt_ext.utils.device import versions

HERE = Path(__file__).parent
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# A run may be cut off, so the most valuable come first: the timings, which settle the defaults and need a GPU whose
# memory is still free, and then whole runs. Attention is last, since it compiles longest and every run probes it.
ORDER = ("full_size", "generation", "runs", "loss_kernel", "fp8_kernel", "aligned_loss", "attention")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.gpu)
            if DEVICE.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or `make gpu-rehearsal`"))
    places = {HERE / f"test_{name}.py": place for place, name in enumerate(ORDER)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A line as each test ends, so that a machine that is taken back leaves what it has found."""
    report = yield
    if (name := item.config.getoption("results")) and (report.when == "call" or not report.passed):
        line = {"test": item.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        line |= dict(item.user_properties) | {"error": report.longreprtext[-3000:], **versions(DEVICE)}
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with Path(name).open("a") as file:
            file.write(json.dumps(line) + "\n")
    return report


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture
def half(device):
    """The name of the half precision that this device has."""
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0) else "bf16"


@pytest.fixture(autouse=True)
def _no_inductor_in_a_rehearsal(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")

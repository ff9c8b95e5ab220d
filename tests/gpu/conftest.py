"""On a GPU these tests are real. Under TRITON_INTERPRET=1 with none, they are a rehearsal at tiny sizes."""

import os
from pathlib import Path

import psutil
import pytest
import torch

from tt_ext.losses import closed_form
from tt_ext.runtime.device import versions

HERE = Path(__file__).parent
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# A part may run out of time, so whole runs come first. Attention is last, since every run probes it.
ORDER = (
    "training",
    "runs",
    "generation",
    "quantizing",
    "loss_kernel",
    "fp8_kernel",
    "aligned_loss",
    "attention",
    "speed",
)
WORKER_BYTES = 6 * 2**30  # of the host's memory and of the GPU's, with the processes that a test starts


def computes(device):
    """The null GPU has a real card's name, and only its arithmetic gives it away."""
    x = torch.randint(100, (64,), generator=torch.Generator().manual_seed(0))
    return (x.to(device) ** 2).tolist() == (x**2).tolist()


def machine():
    if DEVICE.type == "cpu":
        return versions(DEVICE) | {"ran_on": "the CPU, as a rehearsal"}
    if not computes(DEVICE):
        return versions(DEVICE) | {"ran_on": "no GPU, but a device that computes nothing", "gpu": None}
    return versions(DEVICE) | {"ran_on": torch.cuda.get_device_name(DEVICE)}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Most of the time goes to compiling, on the host. Some cores stay free for what the tests launch."""
    if DEVICE.type == "cpu":
        return None
    memory = min(psutil.virtual_memory().total, torch.cuda.get_device_properties(DEVICE).total_memory)
    return max(1, min(3 * len(os.sched_getaffinity(0)) // 4, memory // WORKER_BYTES))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    facts = machine()
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.gpu)
            item.user_properties += facts.items()
            if DEVICE.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
                item.add_marker(pytest.mark.skip(reason="needs a GPU, or `make gpu-rehearsal`"))
    places = {f"test_{name}.py": place for place, name in enumerate(ORDER)}
    last = len(places)
    items.sort(key=lambda item: places.get(item.path.name, last) if HERE in item.path.parents else last)


def pytest_runtest_logreport(report):
    """An illegal access makes every later CUDA call of its process fail, so the next test gets a new process."""
    if report.failed and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(70)


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture
def half(device):
    """The name of the half precision that this device has."""
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0) else "bf16"


@pytest.fixture(autouse=True)
def _compiles_as_if_alone(device, monkeypatch):
    """Graphs of earlier tests would make shapes dynamic, and count towards the limit on recompiles."""
    torch.compiler.reset()
    if device.type == "cpu":
        monkeypatch.setenv("TORCH_COMPILE_BACKEND", "eager")


@pytest.fixture
def with_the_kernel():
    """For a run whose rehearsal must go through the Triton kernel too."""


@pytest.fixture(autouse=True)
def _no_interpreter_in_other_runs(request, device, monkeypatch):
    """Triton's interpreter takes a row at a time, and would take most of a rehearsal's time."""
    if device.type == "cpu" and "with_the_kernel" not in request.fixturenames:
        choice = "tt_ext.training.setup.fastest_chunk_loss"
        monkeypatch.setattr(choice, lambda *_, **__: closed_form.by_blocks)

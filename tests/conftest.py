import gc
import os
from unittest import mock

# Before torch and the hub client read them. Child processes inherit them.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        # The tests compile too few kernels to repay a pool of compilers or a precompiled header.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    }

# The fixtures import torch and tt_ext themselves. xdist's controller needs neither, and its workers wait for it.
import pytest
from support.processes import stop_ignoring_signals


def pytest_configure():
    stop_ignoring_signals()


def pytest_collection_modifyitems(items):
    """xdist hands out whole files in this order. With the quick ones last, its workers finish together."""
    has_slow = {item.path for item in items if item.get_closest_marker("slow")}
    has_fast = {item.path for item in items if not item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path in has_fast, item.path not in has_slow))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # The imported libraries hold so many objects that each full collection would take about half a second.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    os.environ["TT_EXT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _short_collections():
    """Lazy imports and torch's caches pile up, and each later collection would walk them all."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_crash_protection():
    """Nothing here must outlive a power cut, and no monitor may kill pytest. Child processes keep both."""
    with (
        mock.patch("os.fsync", lambda _descriptor: None),
        mock.patch("tt_ext.runtime.watchdog.Monitor"),
    ):
        yield


@pytest.fixture(autouse=True)
def _same_draws():
    """What a test draws must not depend on the process, or on the tests that it ran before."""
    import numpy as np
    import torch

    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(autouse=True)
def _no_charts(request, monkeypatch):
    """Drawing takes longer than a toy run. The report's own tests, and child processes, still draw."""
    if request.path.parent.name != "report":
        monkeypatch.setattr("tt_ext.report.charts.CHARTS", ())


@pytest.fixture(scope="session")
def toys(tmp_path_factory):
    from support.runs import Toys

    from tt_ext.guard.toys import write_toy

    folder = tmp_path_factory.mktemp("toys")
    return Toys(
        write_toy(folder / "student", seed=0, tie_word_embeddings=True),
        write_toy(folder / "teacher", seed=1, hidden_size=64, num_attention_heads=4, num_key_value_heads=2),
    )


@pytest.fixture
def run(toys, tmp_path):
    from support.runs import Runner

    return Runner(toys, tmp_path)

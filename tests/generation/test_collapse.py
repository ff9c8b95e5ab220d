import numpy as np
import pytest

from tt_ext.runtime.logging import captured_logs
from tt_ext.training.on_policy import CollapseMonitor


def line(step, lengths, limit=256):
    lengths = np.minimum(lengths, limit)
    return {
        "step": step,
        "completions": len(lengths),
        "completion_length": float(lengths.mean()),
        "completion_length_std": float(lengths.std()),
        "stop_rate": float((lengths < limit).mean()),
    }


def warnings_of(lengths_by_step):
    monitor = CollapseMonitor()
    with captured_logs() as logs:
        for step, lengths in enumerate(lengths_by_step, 1):
            monitor.observe(line(step, lengths))
    return [record.getMessage() for record in logs]


def around(medians, count=16):
    return [np.ceil(np.random.lognormal(np.log(median), 0.5, count)) for median in medians]


@pytest.mark.parametrize(
    ("medians", "finding"),
    [
        ([80] * 10 + [2] * 10, "by step 12, the student's samples have shrunk"),
        (np.geomspace(100, 2, 150), "have shrunk"),
        ([80] * 10 + [2000] * 10, "samples stop, down from"),
        ([2000] * 15 + [150] * 12 + [2000] * 5, "samples stop, down from"),  # It learned to stop only lately.
        ([20_000] * 40, "none of the student's first 256 samples stopped"),
    ],
)
def test_a_collapse_gets_one_warning(medians, finding):
    (warning,) = warnings_of(around(medians))
    assert finding in warning


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("share_of_long", [0.05, 0.5, 0.9])
def test_noise_gets_none(count, share_of_long):
    assert not warnings_of(np.where(np.random.rand(400, count) < share_of_long, 256, 2))


def test_a_moderate_change_gets_none():
    assert not warnings_of(around([100] * 20 + [65] * 20, count=500))

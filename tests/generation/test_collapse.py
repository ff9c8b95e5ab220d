import numpy as np
import pytest

from tt_ext.runtime.logging import captured_logs
from tt_ext.training.collapse import CollapseMonitor, repeats_itself


def line(step, lengths, limit=256):
    lengths = np.minimum(lengths, limit)
    return {
        "step": step,
        "completions": len(lengths),
        "completion_length": float(lengths.mean()),
        "completion_length_std": float(lengths.std()),
        "stop_rate": float((lengths < limit).mean()),
    }


def warnings_of(lengths_by_step, loop_rates=(), **fields):
    monitor = CollapseMonitor()
    with captured_logs() as logs:
        for step, lengths in enumerate(lengths_by_step, 1):
            loops = np.random.rand(len(lengths)) < (loop_rates[step - 1] if len(loop_rates) else 0)
            monitor.observe(line(step, lengths) | {"loop_rate": loops.mean()} | fields)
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


@pytest.mark.parametrize("medians", [[20] * 10 + [90] * 10, np.geomspace(15, 100, 150)])
def test_growth_counts_only_beyond_the_datas_answers(medians):
    (warning,) = warnings_of(around(medians), answer_length=20)
    assert "have grown" in warning
    assert not warnings_of(around(medians), answer_length=100)
    assert not warnings_of(around(medians))  # With prompts alone, it may be learning the teacher's length.


def test_without_answers_growth_counts_once_samples_are_cut_off():
    (warning,) = warnings_of(around([30] * 10 + [210] * 10, count=64))
    assert "have grown" in warning


@pytest.mark.parametrize("rates", [[0.02] * 20 + [0.5] * 20, np.linspace(0, 0.6, 200)])
def test_loops_get_one_warning(rates):
    (warning,) = warnings_of(around([80] * len(rates)), rates)
    assert "repeat themselves until" in warning


@pytest.mark.parametrize("rates", [[0.05] * 200, [0.3] * 200, np.linspace(0.6, 0, 200)])
def test_loops_that_do_not_increase_get_none(rates):
    assert not warnings_of(around([80] * len(rates), count=4), rates)


def test_a_list_or_a_calculation_is_no_loop():
    start = list(range(100, 130))
    assert repeats_itself(start + [1, 2, 3] * 20) and repeats_itself(start * 3)
    assert not repeats_itself([token for n in range(40) for token in (1, 2, 3, 100 + n, 4, 5, 200 + n)])
    assert not repeats_itself([1] * 12)

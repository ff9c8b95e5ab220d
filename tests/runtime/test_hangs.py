"""Real processes that hang, stop, warn or lose their terminal. support.hanging runs them all at once."""

import json
import signal

import pytest
from support.processes import PYTHON, execute

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hangs")
    execute([*PYTHON, "-m", "support.hanging", folder])
    statuses = json.loads((folder / "statuses.json").read_text())
    return lambda name: (statuses[name], (folder / name).read_text())


@pytest.mark.parametrize(
    ("job", "verdict", "frame"),
    [
        ("stopped", "rank 1 hangs: no heartbeat", "stop_this_process"),
        ("store_stopped", "rank 0 hangs: no heartbeat", "stop_this_process"),
        ("stuck", "rank 1 hangs: no progress in step 7", "stuck_in_a_step"),
        ("stuck_while_others_pause", "rank 0 hangs: no progress in step 7", "stuck_in_a_step"),
        ("stuck_alone", "rank 0 hangs: no progress in step 7", "stuck_in_a_step"),
        ("stalled_download", "rank 1 hangs: its download of owner/teacher has got no data", "http_get"),
        ("gil_alone", "rank 0 hangs: its process is stuck in native code", "holding_the_gil"),
        ("only_rank_stopped", "rank 0 hangs: its process is stopped", "stop_this_process"),
    ],
)
def test_a_hang_ends_every_rank_and_is_reported_with_its_stack(outcome, job, verdict, frame):
    statuses, said = outcome(job)
    assert all(statuses), said
    assert said.count(" hangs: ") == 1, said
    assert verdict in said
    assert frame in said


@pytest.mark.parametrize("job", ["slow", "slow_download", "suspended", "suspended_alone", "closed_output"])
def test_what_is_no_hang_ends_well(outcome, job):
    statuses, said = outcome(job)
    assert not any(statuses), said


def test_each_warning_is_shown_once_and_a_single_ranks_with_its_number(outcome):
    _, said = outcome("warnings")
    assert sorted(line for line in said.splitlines() if line.startswith("Warning")) == [
        "Warning (rank 1): from one rank",
        "Warning: from every rank",
    ]


def test_gloo_takes_the_interface_that_reaches_the_master(outcome):
    assert "Gloo uses lo" in outcome("warnings")[1]


def test_a_rank_that_has_lost_its_launcher_stops(outcome):
    assert outcome("launcher_dies")[0] == [128 + signal.SIGHUP]

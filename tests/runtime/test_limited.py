"""How `make gpu-test` accounts for tests that fail, crash or run out of time."""

import sys

import psutil
import pytest
from support.processes import execute
from support.runs import read_lines

pytestmark = pytest.mark.slow

TESTS = """
import os, pathlib, subprocess, time

def test_passes(): pass
def test_crashes(): os._exit(9)
def test_fails(): assert 1 == 2
def test_passes_later(): pass
def test_hangs():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("pid").write_text(str(child.pid))
    time.sleep(600)
def test_is_not_reached(): pass
"""


def outcomes(folder, chosen, status, *options, seconds=300):
    (folder / "test_it.py").write_text(TESTS)
    command = [sys.executable, "-m", "support.limited", "test_it.py", "--results=results.jsonl"]
    command += [f"--seconds={seconds}", f"-k={chosen}", *options]
    execute(command, status, folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_PLUGINS="xdist.plugin")
    lines = read_lines(folder / "results.jsonl")
    return {line["test"].partition("::test_")[2]: line["outcome"] for line in lines if "test" in line}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.soak
def test_a_crash_fails_only_its_own_test(tmp_path, workers):
    found = outcomes(tmp_path, "passes or crashes or fails", 1, f"--numprocesses={workers}")
    assert found == {"passes": "passed", "crashes": "failed", "fails": "failed", "passes_later": "passed"}


def test_what_the_limit_cuts_off_is_not_run_though_it_passed_before(tmp_path):
    assert outcomes(tmp_path, "reached", 0) == {"is_not_reached": "passed"}
    found = outcomes(tmp_path, "later or hangs or reached", 1, seconds=5)
    assert found == {"passes_later": "passed", "hangs": "not run", "is_not_reached": "not run"}
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

"""The installed commands, as real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support.forked import ForkedProcess

REPOSITORY = Path(__file__).parents[2]
# `tune run` in a new interpreter, as a user starts it. The four commands below it are forked, which is faster.
FRESH_TUNE = [sys.executable, "-c", "from torchtune._cli.tune import main; main()", "run"]
PYTHON = [sys.executable, "-u"]  # for a script, or -m and a module
TUNE = [sys.executable, "-m", "torchtune._cli.tune", "run"]
TT_EXT = [sys.executable, "-m", "tt_ext.cli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
PATIENCE = 600


def stop_ignoring_signals():
    """A background job inherits an ignored SIGINT, and nohup an ignored SIGHUP. The recipe would respect that."""
    for number, default in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, default)


def _can_fork(command):
    # CUDA does not survive a fork.
    on_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return on_cpu and any(command[: len(start)] == start for start in (PYTHON, TUNE, TT_EXT, TORCHRUN))


@contextmanager
def started(command, cwd=None, **environment):
    """The process and its children are killed on the way out, so that a hang cannot outlive its test."""
    path = os.pathsep.join(
        filter(None, [str(REPOSITORY / "tests"), str(REPOSITORY), os.environ.get("PYTHONPATH")])
    )
    command = list(map(str, command))
    env = os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()}
    if _can_fork(command):
        process = ForkedProcess(command, cwd, env)
    else:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes)
    with process:
        try:
            yield process
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):  # torchrun passes the first on to its ranks.
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(40)


def output_of(process, status=0):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output
    return output


def execute(command, status=0, cwd=None, **environment):
    with started(command, cwd, **environment) as process:
        return output_of(process, status)


def wait_for(path, process):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_ranks(jobs, scratch):
    """Runs the named jobs of support.jobs in one launch, since starting takes longer than any of them.

    After a crash, a new launch takes the remaining jobs. Returns all output, and the output of each failed job.
    """
    said, failures, waiting = "", {}, dict(jobs)
    while waiting:
        (scratch / "jobs.json").write_text(json.dumps(waiting, default=str))
        with started(
            [*TORCHRUN, "--nproc_per_node=2", "-m", "support.jobs", scratch / "jobs.json"]
        ) as process:
            output, _ = process.communicate(timeout=PATIENCE)
        said += output
        unfinished = [name for name in waiting if not (scratch / f"{name}.done").exists()]
        if not unfinished:
            assert process.returncode == 0, output
            break
        crashed, *rest = unfinished
        assert (scratch / f"{crashed}.started").exists(), output  # The launch itself failed.
        failures[crashed] = output[-20_000:]
        waiting = {name: jobs[name] for name in rest}
    return said, failures

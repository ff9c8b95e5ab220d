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

REPOSITORY = Path(__file__).parents[2]
TUNE = [sys.executable, "-c", "from torchtune._cli.tune import main; main()", "run"]
TT_EXT = [sys.executable, "-m", "tt_ext.cli"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
PATIENCE = 600


@contextmanager
def started(command, cwd=None, **environment):
    """It and its children are killed on the way out, so that a hang cannot outlive its test."""
    path = os.pathsep.join(
        filter(None, [str(REPOSITORY / "tests"), str(REPOSITORY), os.environ.get("PYTHONPATH")])
    )
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path} | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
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
    """Runs support.jobs in one launch, since starting takes longer than any of them."""
    (scratch / "jobs.json").write_text(json.dumps(jobs, default=str))
    return execute([*TORCHRUN, "--nproc_per_node=2", "-m", "support.jobs", scratch / "jobs.json"])

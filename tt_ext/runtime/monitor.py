"""A small process beside each rank, for the hangs that the rank's own watchdog thread cannot see.

That thread cannot run while the rank is stopped, or while native code holds the GIL. faulthandler's timer is no
substitute: it also fires when a suspended job resumes. This file runs as a script, without torch or tt_ext.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

# The signals that schedulers and terminals send to end a job. Some do not exist on every platform.
_STOP_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPWR")
STOP_SIGNALS = tuple(getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name))
_DUMP_STACKS = signal.SIGVTALRM  # No scheduler sends this one.


class Monitor:
    """Kills this process once `heartbeat` has not been called for `timeout` seconds."""

    def __init__(self, rank: int, timeout: float, interval: float, stopped_is_hung: bool) -> None:
        faulthandler.register(_DUMP_STACKS, file=2, chain=True)  # The signal then ends the process.
        arguments = (os.getpid(), rank, timeout, interval, int(stopped_is_hung))
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            # Tools find a job's ranks by these variables, and this process is not one.
            env={name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")},
        )

    def heartbeat(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):
            self._process.stdin.write(b".")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def dump_stacks_and_kill(pid: int) -> None:
    """Works on a stopped rank too, which a launcher's SIGTERM does not end."""
    with suppress(ProcessLookupError):
        os.kill(pid, _DUMP_STACKS)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.5)
        os.kill(pid, signal.SIGKILL)


def _is_stopped(pid: int) -> bool:
    import psutil  # Only after a missed heartbeat, so that this process starts fast.

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.NoSuchProcess:
        return False


def _watch(pid: int, rank: int, timeout: float, interval: float, stopped_is_hung: bool) -> None:
    for number in STOP_SIGNALS:  # They reach the whole process group, and the rank still has to save.
        signal.signal(number, signal.SIG_IGN)
    silence = 0.0  # Summed from intervals, because a clock would keep running while the job is suspended.
    while os.getppid() == pid:
        if silence >= timeout:
            state = "is stopped" if _is_stopped(pid) else "is stuck in native code"
            with suppress(OSError):
                print(
                    f"\nError: rank {rank} hangs: its process {state}, and has sent no heartbeat for "
                    f"{timeout / 60:g} minutes. Ending it, so that the job can restart. Its stacks:",
                    file=sys.stderr,
                    flush=True,
                )
            dump_stacks_and_kill(pid)
            return
        if select.select([0], [], [], 2 * interval)[0]:
            if not os.read(0, 4096):
                return
            silence = 0
        elif stopped_is_hung or not _is_stopped(pid):
            silence += 2 * interval


if __name__ == "__main__":
    _watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]), sys.argv[5] == "1")

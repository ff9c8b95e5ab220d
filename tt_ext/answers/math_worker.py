"""math-verify in a process of its own, which is this file run as a script.

Its own time-outs are signal handlers. They need the main thread, and cannot interrupt 9^{9^{9^9}}, which is one
operation on an integer. Here the kernel ends the process, and it counts CPU time, so a busy machine changes no result.
"""

import atexit
import functools
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from tt_ext.errors import UserError

_CPU_SECONDS = 5.0
_MAX_BYTES = 4 * 2**30


def find_answer(text: str) -> str | None:
    """The final answer in a text, as it is written there."""
    return _worker(os.getpid()).ask("find", text)


def are_equal(given: str, expected: str) -> bool:
    """Of two expressions in LaTeX. False if the comparison does not end in time."""
    return bool(_worker(os.getpid()).ask("compare", given, expected))


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        # Several models are compared with one reference, and a time-out should be paid for once.
        self.ask = functools.lru_cache(maxsize=4096)(self._ask)
        atexit.register(self._stop)

    def _ask(self, *request: str) -> Any:
        with self._lock:
            reply = ""
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                assert self._process and self._process.stdin and self._process.stdout
                print(json.dumps([_CPU_SECONDS, *request]), file=self._process.stdin, flush=True)
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # After Ctrl-C too, since its late reply would pass for the next one.
                    self._stop()
            return json.loads(reply or "null")

    def _start(self) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # A signal to the job must not turn a right answer into a wrong one.
        )
        assert process.stdout
        if (status := process.stdout.readline().strip()) != "ready":
            raise UserError(f"math-verify cannot start: {status or 'its process ended'}. Install it again.")

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


@functools.cache
def _worker(_process_id: int) -> _Worker:
    """A forked process must not share its parent's pipes."""
    return _Worker()


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    try:
        from math_verify import LatexExtractionConfig, parse, verify
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return

    def find(text: str) -> str | None:
        found = parse(text, extraction_mode="first_match", parsing_timeout=None)
        return next((each for each in found if isinstance(each, str)), None)

    def compare(given: str, expected: str) -> bool:
        config = [LatexExtractionConfig(boxed_match_priority=0)]
        target, gold = (
            parse(f"\\boxed{{{x}}}", config, extraction_mode="first_match", parsing_timeout=None)
            for x in (given, expected)
        )
        return bool(verify(gold, target, timeout_seconds=None))

    with suppress(ValueError, OSError):  # A lower limit may be in force.
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    compare(r"\frac{x}{2}", "0.5x")  # sympy's and the parser's first use must not count against an answer.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        seconds, job, *texts = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = find(*texts) if job == "find" else compare(*texts)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

"""Runs pytest under a time limit, and accounts for every test: python -m support.limited --help

The limit is kept from outside, since a process that waits in a driver or a compiler answers no signal handler.
"""

import argparse
import json
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.results import append


def run_until(deadline, command):
    """The exit status, or None if the time ran out."""
    process = psutil.Popen(command)
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except psutil.TimeoutExpired:
        # Launchers start sessions of their own, so a signal to the process group would leave them on the GPU.
        family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=5)
        return None


def run_tests(paths, options, results, seconds):
    """The last line of each collected test. If pytest dies, a new one takes the tests that are left."""
    deadline, start = time.monotonic() + seconds, results.stat().st_size if results.exists() else 0
    command = [sys.executable, "-m", "pytest", "-p", "support.results", f"--results={results}", *options]

    def progress():
        text = results.read_bytes()[start:] if results.exists() else b""
        lines = [json.loads(line) for line in text.splitlines()]
        collected = next((line["collected"] for line in lines if "collected" in line), [])
        ended = {line["test"]: line for line in lines if "test" in line}
        return ended, [test for test in collected if test not in ended]

    left = paths
    while left:
        given, status = left, run_until(deadline, [*command, *left])
        ended, left = progress()
        never_began = status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR) and not ended
        if never_began or status == pytest.ExitCode.INTERRUPTED:
            sys.exit("pytest was interrupted, or could not collect the tests. Its output says why.")
        if status is None:
            for test in left:
                append(results, {"test": test, "outcome": "not run", "error": f"No result in {seconds:g} s."})
            break
        if left == given:
            append(results, {"test": left[0], "outcome": "failed", "error": "Its process died."})
            left = left[1:]
    return list(progress()[0].values())


def summary(lines):
    rows = []
    for line in lines:
        if line["outcome"] != "passed":
            errors = [text for text in line["error"].splitlines() if text.startswith("E ")]
            reason = errors[0] if errors else line["error"].strip().rpartition("\n")[2]
            rows.append(f"{line['outcome']}: {line['test']}: {reason[:200]}")
        if "figures" in line:
            rows.append(f"{line['test']}: {json.dumps(line['figures'])}")
    counts = ", ".join(f"{n} {outcome}" for outcome, n in Counter(x["outcome"] for x in lines).items())
    places = "".join(f" Ran on {place}." for place in {line["ran_on"] for line in lines if "ran_on" in line})
    return "\n".join([*rows, f"{counts or 'No test was run'}.{places}"])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to pytest, as --name=value."
    )
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    arguments, options = parser.parse_known_args()
    lines = run_tests(arguments.paths, options, arguments.results, arguments.seconds)
    print(f"\n{summary(lines)} The results are in {arguments.results}.")
    outcomes = {line["outcome"] for line in lines}
    sys.exit(0 if "passed" in outcomes and outcomes <= {"passed", "skipped"} else 1)


if __name__ == "__main__":
    main()

"""A pytest plugin that appends a line of JSON as each test ends, so a run that is cut off keeps what it found."""

import json
from pathlib import Path

import pytest


def append(file, line):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with Path(file).open("ab", buffering=0) as stream:  # One write, so that workers' lines cannot mix.
        stream.write(f"{json.dumps(line)}\n".encode())


def pytest_addoption(parser):
    parser.addoption("--results", required=True, help="the file to append to")


def pytest_collection_finish(session):
    if getattr(session.config, "workerinput", {}).get("workerid", "gw0") == "gw0":
        append(session.config.getoption("results"), {"collected": [item.nodeid for item in session.items]})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" or not report.passed:
        line = {"test": item.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        line |= dict(item.user_properties) | {"error": report.longreprtext[-3000:]}
        append(item.config.getoption("results"), line)
    return report

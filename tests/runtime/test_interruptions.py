"""Signals, a failing logger, damaged metrics and a full disk: none of them may cost the training."""

import os
import resource
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from support.runs import read_lines

from tt_ext.cli import main
from tt_ext.errors import UserError
from tt_ext.report.metrics import MetricsFile
from tt_ext.runtime import launcher
from tt_ext.runtime.exits import StopRequest, plain_errors


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU"])
def test_a_signal_is_only_noted_however_often_it_comes(name, handle):
    number, stop, unheard = signal.Signals[f"SIG{name}"], StopRequest(), []
    handle(number, lambda *_: unheard.append(name))
    with stop.listening():
        for _ in range(3):
            signal.raise_signal(number)
    assert (stop.signal_number, unheard) == (number, [])
    signal.raise_signal(number)
    assert unheard == [name]


def test_nohup_stays_in_force_and_a_second_ctrl_c_stops_at_once(handle):
    handle(signal.SIGHUP, signal.SIG_IGN)
    handle(signal.SIGINT, signal.default_int_handler)
    with (stop := StopRequest()).listening():
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGINT)
        assert stop.signal_number == signal.SIGINT
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_an_error_cannot_steer_the_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with pytest.raises(SystemExit), plain_errors():
        raise UserError("\x1b[2J")
    with pytest.raises(ValueError) as error, plain_errors():
        raise ValueError(chr(27) + "[2J")
    sys.excepthook(error.type, error.value, error.tb)
    for command in (["report", "\x1b[2J"], ["ls", "\x1b[2J"]):
        with pytest.raises(SystemExit):
            main(command)
    said = capsys.readouterr().err
    assert "\x1b" not in said
    assert said.count("\\x1b[2J") >= 4


def test_a_failing_logger_is_warned_of_once_and_tried_again(run, capsys, monkeypatch):
    calls = []

    def fail(*_args, step=None):
        calls.append(step)
        raise ConnectionError("the service is down")

    for method in ("log_config", "log_dict", "close"):
        monkeypatch.setattr(f"torchtune.training.metric_logging.StdoutLogger.{method}", fail)
    monkeypatch.delattr("torchtune.training.metric_logging.StdoutLogger.__del__", raising=False)
    output = run("metric_logger=torchtune.training.metric_logging.StdoutLogger")
    assert output.column("step") == [1, 2]
    assert calls == [None, 1, 2, None]
    assert capsys.readouterr().out.count("the service is down") == 1


def test_damaged_metrics_block_neither_a_report_nor_a_resume_and_are_kept(run, capsys):
    folder = run(into="out").folder
    first, second = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    damaged = b'\x00\xff\n[1]\n{"loss": 1}\n{"step": 1, "loss": "x"}\n'
    (folder / "metrics.jsonl").write_bytes(first + b"\n" + damaged + second + b'{"step": 3, "lo')
    main(["report", str(folder)])
    assert "5 damaged line(s), the first at line 3" in capsys.readouterr().out
    assert run("resume_from_checkpoint=True", "max_steps=3", into="out").column("step") == [1, 2, 3]
    assert (folder / "metrics.jsonl.damaged").read_bytes() == damaged + b'{"step": 3, "lo\n'


def test_metrics_wait_out_a_full_disk(tmp_path, capsys):
    file, lines = MetricsFile(tmp_path), [{"step": step, "loss": 0.5} for step in range(1, 5)]
    file.append(lines[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file.path.stat().st_size + 5, limits[1]))
    try:
        file.append(lines[1])
        file.append(lines[2])
        file.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    said = capsys.readouterr().out
    assert said.count("cannot write") == said.count("steps 2 to 3 are lost") == 1
    assert read_lines(file.path) == lines[:1]
    file.append(lines[3])
    assert read_lines(file.path) == lines


@pytest.mark.parametrize(("given", "expected"), [({}, "eth1"), ({"GLOO_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_gloo_avoids_loopback_on_a_master_that_knows_itself_by_that_address(monkeypatch, given, expected):
    routes = {"master": "127.0.0.1", "10.1.0.2": "10.1.0.1"}
    interfaces = {"lo": "127.0.0.1", "eth0": "10.0.0.1", "eth1": "10.1.0.1"}
    found = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "master"} | given)
    monkeypatch.setattr(launcher, "_own_address_towards", routes.get)
    monkeypatch.setattr(launcher.psutil, "net_if_addrs", lambda: found)
    store = dist.HashStore()
    store.set("address/1", "10.1.0.2")
    launcher.choose_gloo_interface(store, 0, 2)
    assert os.environ["GLOO_SOCKET_IFNAME"] == expected


def test_a_restart_is_not_misled_by_the_keys_of_the_start_before(monkeypatch):
    store = dist.HashStore()
    monkeypatch.setattr(launcher, "_shared_connection", lambda: store)
    monkeypatch.setattr(launcher, "_attempt", None)
    other = threading.Thread(target=launcher.start_attempt, args=(1, 2, 60))
    other.start()
    launcher.start_attempt(0, 2, 60)
    other.join()
    for rank, absent in ((0, 1), (1, 0)):
        with pytest.raises(UserError, match=f"Rank {absent} did not start"):
            launcher.start_attempt(rank, 2, 0.1)

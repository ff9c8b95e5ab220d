"""Ends a job that hangs, and names the rank at fault, so that the launcher can restart it.

A job hangs when a rank sends no heartbeat for the timeout, or when no rank makes progress for that long.
Progress is judged over all ranks, because one rank may compile or export while the others wait for it.
A download hangs when no data arrives for that long, whatever the other ranks do.

Under tt_ext.api the process is the caller's, so the call raises instead, as soon as its thread runs Python again.
"""

import ctypes
import itertools
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
import torch.distributed as dist

from tt_ext.errors import UserError
from tt_ext.runtime.console import flush_output, print_error
from tt_ext.runtime.exits import is_command, print_once
from tt_ext.runtime.hub import running_download
from tt_ext.runtime.launcher import (
    ask_store,
    launcher_store,
    name_ranks,
    new_connection,
    store_is_in_rank_zero,
    under_launcher,
)
from tt_ext.runtime.logging import flush_warnings
from tt_ext.runtime.monitor import Monitor, dump_stacks_and_kill
from tt_ext.runtime.torch_internals import collectives_started, stop_watching_compiles, watch_compiles

_STACK_FRAMES = 40
_watch_numbers = itertools.count()  # Gives each watch a prefix in the store, the same on every rank.


class _Hang(BaseException):
    """Raised inside the thread that hangs. Like KeyboardInterrupt, it passes each `except Exception` on its way."""


class _Interrupter:
    """Lets another thread raise `_Hang` in this one."""

    _SIGNAL = signal.SIGVTALRM  # No scheduler sends this one.

    def __init__(self) -> None:
        self._thread_id, self._is_due = threading.get_ident(), False
        # Only a signal ends a sleep or a blocking read, and only the main thread can handle one.
        self._uses_signal = threading.current_thread() is threading.main_thread()
        if self._uses_signal:
            self._handler = signal.signal(self._SIGNAL, self._handle)

    def interrupt(self) -> None:
        self._is_due = True
        if self._uses_signal:
            signal.pthread_kill(self._thread_id, self._SIGNAL)
        else:
            self._set_pending(ctypes.py_object(_Hang))

    def close(self) -> None:
        was_due, self._is_due = self._is_due, False
        if self._uses_signal:
            signal.signal(self._SIGNAL, signal.SIG_DFL if self._handler is None else self._handler)
        elif was_due:
            self._set_pending(None)

    def _handle(self, _number: int, _frame: object) -> None:
        if self._is_due:
            raise _Hang

    def _set_pending(self, exception: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread_id), exception)


class _Heartbeat(NamedTuple):
    number: int  # Increases as long as the process runs Python at all.
    progress: int  # Increases as long as it completes work.
    collectives: int
    label: str
    host: str
    pid: int
    started: float  # With `host` and `pid`, this identifies the process.

    def is_on_this_machine(self) -> bool:
        with suppress(psutil.Error):
            return (
                self.host == socket.gethostname() and psutil.Process(self.pid).create_time() == self.started
            )
        return False


class _HeartbeatExchange:
    """Exchanges heartbeats through the launcher's store, on a thread of its own since the store can block."""

    def __init__(self, name: str, rank: int, size: int, interval: float) -> None:
        self.name, self.rank, self.size, self.interval = name, rank, size, interval
        self.latest: dict[int, _Heartbeat] = {}
        self.rounds = 0  # Increases as long as the store responds.
        self._closed = threading.Event()

    def start(self, heartbeat: Callable[[], _Heartbeat], stack: Callable[[], str]) -> None:
        self._thread = threading.Thread(target=self._run, args=(heartbeat, stack), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(5)

    def stacks(self) -> dict[int, str]:
        """Each rank's stack at its last heartbeat, so that there is one even for a rank that has frozen since."""

        def fetch() -> dict[int, str]:
            store = self._connect()
            return {rank: store.get(f"stack/{rank}").decode() for rank in list(self.latest)}

        return ask_store(fetch, {})

    def _connect(self) -> dist.Store:
        return dist.PrefixStore(self.name, launcher_store(new_connection()))

    def _run(self, heartbeat: Callable[[], _Heartbeat], stack: Callable[[], str]) -> None:
        store, ranks = None, list[int]()
        while True:
            try:
                store = store or self._connect()
                store.multi_set(  # type: ignore[attr-defined]
                    [f"stack/{self.rank}", f"heartbeat/{self.rank}"], [stack(), json.dumps(heartbeat())]
                )
                ranks += [r for r in range(self.size) if r not in ranks and store.check([f"heartbeat/{r}"])]
                found = store.multi_get([f"heartbeat/{rank}" for rank in ranks])
                self.latest = {r: _Heartbeat(*json.loads(text)) for r, text in zip(ranks, found, strict=True)}
                self.rounds += 1
            except RuntimeError:
                store = None  # A call that timed out leaves its late answer on the connection.
            if self._closed.wait(self.interval):
                return


def _stack_of(thread_id: int) -> str:
    frame = sys._current_frames().get(thread_id)
    frames = list(traceback.walk_stack(frame))[:_STACK_FRAMES] if frame else []
    return "\n".join(
        f"  File {found.f_code.co_filename!r}, line {line}, in {found.f_code.co_name}"
        for found, line in reversed(frames)
    )


def _describe_ranks(heartbeats: dict[int, _Heartbeat], stacks: dict[int, str], suspects: list[int]) -> str:
    """Each rank's host and stack, with the suspects first. Ranks with the same stack share an entry."""
    groups = defaultdict(list)
    for rank, heartbeat in sorted(heartbeats.items()):
        groups[rank not in suspects, heartbeat.label, stacks.get(rank, "  (no stack)")].append(rank)
    entries = []
    for (_, label, stack), ranks in sorted(groups.items()):
        hosts = ", ".join(sorted({heartbeats[rank].host for rank in ranks}))
        entries.append(f"Last seen of {name_ranks(ranks)} on {hosts}, in {label}:\n{stack}")
    return "\n".join(entries)


class Watchdog:
    """Detects hangs inside `watching`. The other methods only record state, so are always safe."""

    def __init__(self) -> None:
        self.groups: list[dist.ProcessGroup] = []  # Their collective counts show which rank is behind.
        self._label: str | None = None
        self._progress = 0
        self._pauses: list[None] = []  # A list, because any thread may append and pop.
        self._waiting: set[int] = set()  # thread ids
        self._is_compiling = self._is_watching = False

    def progress(self, label: str) -> None:
        """Reports that this rank is starting the work `label`. The watchdog counts as paused until the first call."""
        self._label = label
        self._progress += 1
        if self._is_watching:
            self._register_compile_callbacks()

    @contextmanager
    def phase(self, label: str) -> Iterator[None]:
        """For work that reports its progress in the midst of set-up. What follows it is paused as it was before."""
        before = self._label
        self.progress(label)
        try:
            yield
        finally:
            self._label = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends the progress timeout, for work of unknown length. Missing heartbeats are still detected."""
        self._pauses.append(None)
        try:
            yield
        finally:
            self._pauses.pop()
            self._progress += 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks. It never counts as progress, even when paused, so a deadlock is detected."""
        self._waiting.add(threading.get_ident())
        try:
            yield
        finally:
            self._waiting.discard(threading.get_ident())

    @contextmanager
    def watching(self, rank: int, size: int, minutes: float | None) -> Iterator[None]:
        if minutes is None:
            yield
            return
        self._register_compile_callbacks()
        self._is_watching = True
        watch = _Watch(self, rank, size, 60 * minutes)
        try:
            yield
        except _Hang:
            raise UserError(watch.verdict) from None
        finally:
            watch.close()
            self._is_watching = False
            stop_watching_compiles(self._compile_started, self._compile_ended)

    def status(self, thread_id: int) -> tuple[int, int, str]:
        """The progress count, the count of collectives, and the label."""
        is_paused = self._label is None or bool(self._pauses)
        if self._is_compiling or (is_paused and thread_id not in self._waiting):
            self._progress += 1
        return self._progress, sum(map(collectives_started, self.groups)), self._label or "setup"

    def _register_compile_callbacks(self) -> None:
        # Compiling counts as progress. This is checked repeatedly because torch.compiler.reset() drops callbacks.
        watch_compiles(self._compile_started, self._compile_ended)

    def _compile_started(self, _arguments: object) -> None:
        self._is_compiling = True

    def _compile_ended(self, _arguments: object) -> None:
        self._is_compiling = False
        self._progress += 1


class _Watch:
    """The thread that looks at the heartbeats, and ends the process if they show a hang."""

    def __init__(self, watchdog: Watchdog, rank: int, size: int, timeout: float) -> None:
        self.watchdog, self.rank, self.size, self.timeout = watchdog, rank, size, timeout
        self.interval = min(timeout / 10, 5)
        self._thread_id = threading.get_ident()
        self._process = (socket.gethostname(), os.getpid(), psutil.Process().create_time())
        self._own = _Heartbeat(0, *watchdog.status(self._thread_id), *self._process)
        self._unchanged: dict[Hashable, tuple[object, float]] = {}
        self._closed = threading.Event()
        # With several ranks, the others report a silent one, so its own monitor waits twice as long. If every
        # process of the job is stopped, the job was suspended and does not hang.
        patience, stopped_is_hung = timeout if size == 1 else 2 * timeout, size == 1 and under_launcher()
        self._monitor = Monitor(rank, patience, self.interval, stopped_is_hung) if is_command() else None
        self._interrupter = None if self._monitor else _Interrupter()
        self.verdict = ""
        self._exchange = _HeartbeatExchange(f"watch/{next(_watch_numbers)}", rank, size, self.interval)
        if size > 1:
            self._exchange.start(lambda: self._own, lambda: _stack_of(self._thread_id))
        self._thread = threading.Thread(target=self._run, name="tt_ext watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        if self._monitor:
            self._monitor.close()
        if self._interrupter:
            self._interrupter.close()
        if self.size > 1:
            self._exchange.close()

    def _run(self) -> None:
        while not self._closed.wait(self.interval):
            if self._monitor:
                self._monitor.heartbeat()
            self._own = _Heartbeat(
                self._own.number + 1, *self.watchdog.status(self._thread_id), *self._process
            )
            if not self.verdict:
                self._check(self._exchange.latest | {self.rank: self._own})

    def _check(self, heartbeats: dict[int, _Heartbeat]) -> None:
        duration = f"{self.timeout / 60:g} minutes"
        # While the store does not respond, stale heartbeats say nothing about the other ranks.
        store_silence = self._seconds_unchanged("store", self._exchange.rounds) if self.size > 1 else 0
        silent = []
        for rank in range(self.size):
            number = heartbeats[rank].number if rank in heartbeats else None
            if self._seconds_unchanged(rank, number, is_known=not store_silence) >= self.timeout:
                silent.append(rank)
        if store_silence >= self.timeout and store_is_in_rank_zero() and self.rank != 0:
            silent = [0]
        if silent:
            self._end(
                heartbeats,
                silent,
                f"no heartbeat for {duration}, so it is stopped or frozen",
                are_silent=True,
            )

        download = running_download()
        if self._seconds_unchanged("download", download) >= self.timeout and download:
            self._end(
                heartbeats, [self.rank], f"its download of {download[0]} has got no data for {duration}"
            )

        progress = sum(heartbeat.progress for heartbeat in heartbeats.values())
        if self._seconds_unchanged("progress", progress) < self.timeout:
            return
        if store_silence >= self.timeout / 2:
            cause = (
                f"no progress for {duration}, and no answer from the launcher at {os.environ['MASTER_ADDR']}"
            )
            self._end({self.rank: self._own}, [self.rank], cause)
        # A frozen rank stalls the others before its heartbeat times out. Wait for that, to blame the right rank.
        if any(self._unchanged[rank][1] >= self.timeout / 2 for rank in range(self.size)):
            return
        fewest = min(heartbeat.collectives for heartbeat in heartbeats.values())
        behind = [rank for rank in sorted(heartbeats) if heartbeats[rank].collectives == fewest]
        cause = f"no progress in {heartbeats[behind[0]].label} for {duration}"
        if len(behind) < self.size:
            cause += ", while the other ranks wait in a collective"
        elif self.size > 1:
            cause += ", and no rank is behind the others"
        self._end(heartbeats, behind, cause)

    def _seconds_unchanged(self, key: Hashable, value: object, is_known: bool = True) -> float:
        """How long `value` has stayed the same. It sums intervals, since a clock runs on in a suspended job."""
        before, seconds = self._unchanged.get(key, (value, 0))
        seconds = seconds + self.interval * is_known if value == before else 0
        self._unchanged[key] = value, seconds
        return seconds

    def _end(
        self, heartbeats: dict[int, _Heartbeat], suspects: list[int], cause: str, are_silent: bool = False
    ) -> None:
        finding = f"{name_ranks(suspects)} hang{'s' if len(suspects) == 1 else ''}: {cause}."
        if self._interrupter is not None:
            self._raise_in_caller(self._interrupter, finding)
            return
        assert self._monitor is not None
        try:
            # This thread sends no more heartbeats, so the monitor would kill the process in mid-report.
            self._monitor.close()
            stacks = self._exchange.stacks() if self.size > 1 else {}
            stacks[self.rank] = _stack_of(self._thread_id)
            print_once(  # On a new line, since the progress bar is still open.
                f"\nError: {finding} Ending the job, "
                "so that it can restart with resume_from_checkpoint=True. If the work was only slow, raise "
                f"hang_timeout_minutes.\n{_describe_ranks(heartbeats, stacks, suspects)}"
            )
            for rank in suspects if are_silent else ():
                if rank in heartbeats and heartbeats[rank].is_on_this_machine():
                    dump_stacks_and_kill(heartbeats[rank].pid)
            flush_warnings()
            flush_output()
            if self.size > 1:
                # Give other nodes time to detect the hang too, and to kill their own stopped ranks.
                time.sleep(3 * max(self.interval, 1))
        finally:
            os._exit(1)  # The main thread is stuck, so no exception would reach it.

    def _raise_in_caller(self, interrupter: _Interrupter, finding: str) -> None:
        if self.verdict or self._closed.is_set():
            return
        self.verdict = (
            f"{finding[0].upper()}{finding[1:]} Call again with resume_from_checkpoint=True. If the work was only "
            "slow, raise hang_timeout_minutes."
        )
        # Printed too, since a thread that is stuck in native code cannot raise.
        print_error(f"\nError: {self.verdict}\n{_stack_of(self._thread_id)}")
        interrupter.interrupt()

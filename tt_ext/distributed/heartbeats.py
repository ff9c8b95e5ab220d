"""The heartbeats that ranks exchange, and the report built from them when the job hangs."""

import json
import socket
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch.distributed as dist

from tt_ext.utils.launcher import ask_store, launcher_store, name_ranks, new_connection

_STACK_FRAMES = 40


class Heartbeat(NamedTuple):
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


class HeartbeatExchange:
    """Exchanges heartbeats through the launcher's store, on a thread of its own since the store can block."""

    def __init__(self, name: str, rank: int, size: int, interval: float) -> None:
        self.name, self.rank, self.size, self.interval = name, rank, size, interval
        self.latest: dict[int, Heartbeat] = {}
        self.rounds = 0  # Increases as long as the store responds.
        self._closed = threading.Event()

    def start(self, heartbeat: Callable[[], Heartbeat], stack: Callable[[], str]) -> None:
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

    def _run(self, heartbeat: Callable[[], Heartbeat], stack: Callable[[], str]) -> None:
        store, ranks = None, list[int]()
        while True:
            try:
                store = store or self._connect()
                store.multi_set(  # type: ignore[attr-defined]
                    [f"stack/{self.rank}", f"heartbeat/{self.rank}"], [stack(), json.dumps(heartbeat())]
                )
                ranks += [r for r in range(self.size) if r not in ranks and store.check([f"heartbeat/{r}"])]
                found = store.multi_get([f"heartbeat/{rank}" for rank in ranks])
                self.latest = {r: Heartbeat(*json.loads(text)) for r, text in zip(ranks, found, strict=True)}
                self.rounds += 1
            except RuntimeError:
                store = None  # A call that timed out leaves its late answer on the connection.
            if self._closed.wait(self.interval):
                return


def stack_of(thread_id: int) -> str:
    frame = sys._current_frames().get(thread_id)
    frames = list(traceback.walk_stack(frame))[:_STACK_FRAMES] if frame else []
    return "\n".join(
        f"  File {found.f_code.co_filename!r}, line {line}, in {found.f_code.co_name}"
        for found, line in reversed(frames)
    )


def describe_ranks(heartbeats: dict[int, Heartbeat], stacks: dict[int, str], suspects: list[int]) -> str:
    """Each rank's host and stack, with the suspects first. Ranks with the same stack share an entry."""
    groups = defaultdict(list)
    for rank, heartbeat in sorted(heartbeats.items()):
        groups[rank not in suspects, heartbeat.label, stacks.get(rank, "  (no stack)")].append(rank)
    entries = []
    for (_, label, stack), ranks in sorted(groups.items()):
        hosts = ", ".join(sorted({heartbeats[rank].host for rank in ranks}))
        entries.append(f"Last seen of {name_ranks(ranks)} on {hosts}, in {label}:\n{stack}")
    return "\n".join(entries)

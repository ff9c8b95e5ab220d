"""The launcher's key-value store. The ranks find each other through it, and agree on who shows a warning."""

import atexit
import functools
import ipaddress
import os
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import psutil
import torch.distributed as dist
import xxhash

from tt_ext.errors import UserError

T = TypeVar("T")

_STORE_SECONDS = 10
_attempt: str | None = None  # Set by `start_attempt`.
_DELAY_SECONDS = 5


def under_launcher() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def store_is_in_rank_zero() -> bool:
    """torchrun's agent serves the store itself. Other launchers leave that to rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def launcher_store(connection: dist.Store | None = None) -> dist.Store:
    """The launcher's key-value store, which works before and after the process group does."""
    attempt = _attempt or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"tt_ext/{attempt}", connection or _shared_connection())


def new_connection() -> dist.Store:
    """A separate connection for a background thread. A connection serves one call at a time, and can block."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, timeout=timedelta(seconds=_STORE_SECONDS))


def ask_store(request: Callable[[], T], default: T, seconds: float = _STORE_SECONDS) -> T:
    """The result of `request`, or `default` if the store is gone or its process does not answer."""
    result = [default]

    def ask() -> None:
        with suppress(RuntimeError):
            result[0] = request()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return result[0]


def start_attempt(rank: int, size: int, seconds: float) -> None:
    """Waits for all ranks, and moves `launcher_store` to keys that no earlier start of the job has used.

    torchrun keeps its store across restarts. Its restart count does not identify an attempt, since a node does not
    count a restart that another node caused. So each rank posts a new id, and rank 0 replies to that id.
    """
    global _attempt
    store, own_id = dist.PrefixStore("tt_ext/start", _shared_connection()), uuid.uuid4().hex

    def wait_for(missing_ranks: Callable[[], list[int]]) -> None:
        waited = 0.0  # Summed from sleeps, because a clock would keep running while the job is suspended.
        while missing := missing_ranks():
            if waited > seconds:
                raise UserError(
                    f"{name_ranks(missing).capitalize()} did not start within {seconds / 60:g} minutes. "
                    "Check the nodes, or raise hang_timeout_minutes."
                )
            time.sleep(0.02)
            waited += 0.02

    def reply_to_missing_ranks() -> list[int]:
        missing = [other for other in range(1, size) if not store.check([f"{own_id}/joined/{other}"])]
        for other in missing:
            if store.check([f"id/{other}"]):
                store.set(f"reply/{store.get(f'id/{other}').decode()}", own_id)
        return missing

    if rank == 0:
        wait_for(reply_to_missing_ranks)
        _attempt = own_id
    else:
        store.set(f"id/{rank}", own_id)
        wait_for(lambda: [] if store.check([f"reply/{own_id}"]) else [0])
        _attempt = store.get(f"reply/{own_id}").decode()
        store.set(f"{_attempt}/joined/{rank}", "")


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Sets GLOO_SOCKET_IFNAME. By default Gloo binds to the host name's address, which is often loopback."""
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", address)
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if address and not _is_reachable(address):
        # On the master's node MASTER_ADDR may resolve to loopback, so use the route to another node.
        addresses = [found.decode() for found in store.multi_get([f"address/{r}" for r in range(size)])]
        if remote := next(filter(_is_reachable, addresses), None):
            address = _own_address_towards(remote)
    for interface, entries in psutil.net_if_addrs().items():
        if address and any(entry.address.partition("%")[0] == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
            return


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _own_address_towards(host: str) -> str:
    """Empty if there is no route. Connecting a UDP socket looks the route up and sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, int(os.environ["MASTER_PORT"])))
            return str(probe.getsockname()[0]).partition("%")[0]
    return ""


def _is_reachable(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


@functools.cache
def _shared_connection() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return store


class RankWarnings:
    """Shows a warning once. The ranks compare through the store, since a warning cannot be a collective.

    Rank 0 prints at once. Another rank waits a moment, and prints with its number unless rank 0 has raised it too.
    """

    def __init__(
        self, store: Callable[[], dist.Store], rank: int, size: int, show: Callable[[str], None]
    ) -> None:
        self.store, self.rank, self.size, self.show = store, rank, size, show
        self._occurrences: Counter[str] = Counter()
        self._pending: list[tuple[str, str, threading.Timer]] = []
        self._lock = threading.Lock()
        self._store_answers = True

    def warn(self, message: str) -> None:
        digest = xxhash.xxh3_64_hexdigest(message.encode(errors="backslashreplace"))
        self._occurrences[digest] += 1
        key = f"warning/{digest}/{self._occurrences[digest]}"

        def post() -> list[int]:
            self.store().append(key, f"{self.rank} ")  # type: ignore[attr-defined]
            shown = [f"{key}/shown/{rank}" for rank in range(1, self.size)]
            return [] if self.rank == 0 and self.store().check(shown) else [self.rank]

        is_new = self._ask(post)
        if self.rank != 0:
            timer = threading.Timer(_DELAY_SECONDS, self.flush, [key])
            timer.daemon = True
            with self._lock:
                self._pending.append((key, message, timer))
            timer.start()
        elif is_new:
            self.show(f"Warning: {message}")

    def flush(self, only_key: str | None = None) -> None:
        with self._lock:
            for entry in [entry for entry in self._pending if only_key in (None, entry[0])]:
                self._pending.remove(entry)
                key, message, timer = entry
                timer.cancel()
                if ranks := self._ask(functools.partial(self._claim, key)):
                    self.show(f"Warning ({name_ranks(ranks)}): {message}")

    def _claim(self, key: str) -> list[int]:
        """The ranks that have raised this warning, and for which nobody has shown it yet."""
        ranks = sorted(set(map(int, self.store().get(key).split())))
        if 0 in ranks:
            return []
        return [rank for rank in ranks if self.store().add(f"{key}/shown/{rank}", 1) == 1]

    def _ask(self, request: Callable[[], list[int]]) -> list[int]:
        """Once the store has failed to respond, each rank prints its own warnings and stops asking it."""
        ranks = ask_store(request, None) if self._store_answers else None
        self._store_answers = ranks is not None
        return [self.rank] if ranks is None else ranks


@functools.cache
def of_this_rank(show: Callable[[str], None]) -> RankWarnings:
    connection = functools.cache(new_connection)
    warnings = RankWarnings(
        lambda: launcher_store(connection()),
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        show,
    )
    atexit.register(warnings.flush)
    return warnings

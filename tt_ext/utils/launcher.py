"""The launcher's key-value store, and how the ranks find each other through it."""

import functools
import ipaddress
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import psutil
import torch.distributed as dist

from tt_ext.errors import UserError

T = TypeVar("T")

_STORE_SECONDS = 10
_attempt: str | None = None  # Set by `start_attempt`.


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

"""Spreads requests over the servers, retries them, and hands out only answers that came from the probed model.

A model can change between any two requests with no error to show it: behind a proxy, or by an update in place.
So each answer is held until a probe that was sent after it has passed, and no caller has anything to take back.
"""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import tenacity

from tt_ext.runtime.logging import logger
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served.endpoint import BadReply, Rejected, ServerError, Unreachable, WrongModel
from tt_ext.teacher.served.protocols import Server

T = TypeVar("T")

FIRST_DELAY, _LONGEST_DELAY = 0.25, 15.0  # seconds
_BAD_REPLIES = 5  # to one request. A server that is up is unlikely to answer it better later.


class _Failure(NamedTuple):
    time: float
    is_bad_reply: bool


@dataclass(eq=False)
class _Replica:
    server: Server
    in_flight: int = 0
    last_used: float = 0.0
    failures: int = 0  # in a row
    failed_at: float = 0.0
    retry_at: float = 0.0
    next_probe: Future[None] | None = None  # It has not been sent yet.
    probing: threading.Lock = field(default_factory=threading.Lock)


class ServerPool:
    """Safe to use from several threads."""

    def __init__(
        self,
        servers: Sequence[Server],
        check_model: Callable[[Server], None],
        retry_seconds: float,
        rank: int,
    ) -> None:
        """`check_model` raises `WrongModel` unless the server still gives what it gave before step 1."""
        start = rank % len(servers)  # Each rank starts at another server.
        self._replicas = [_Replica(server) for server in (*servers[start:], *servers[:start])]
        self._check_model, self._retry_seconds = check_model, retry_seconds
        self._lock = threading.Lock()
        self._down_since: float | None = None  # the first failure since any server last answered well

    def call(self, request: Callable[[Server], T], subject: str) -> T:
        """Returns a checked server's answer, or raises `TeacherUnavailable`. `subject` is for messages."""
        failures: list[_Failure] = []
        # It does not wait: each server has its own back-off, which all threads share through `_acquire`.
        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception_type(ServerError))
        return retrying(self._attempt, request, subject, failures)

    def _attempt(self, request: Callable[[Server], T], subject: str, failures: list[_Failure]) -> T:
        replica, sent_at = self._acquire(), time.monotonic()
        try:
            answer = self._confirmed(replica, request)
        except ServerError as error:
            failures.append(_Failure(time.monotonic(), isinstance(error, BadReply)))
            down_since = min(failures[0].time, self._record_failure(replica, error, sent_at))
            if advice := self._reason_to_stop(error, sum(f.is_bad_reply for f in failures), down_since):
                when = "" if isinstance(error, WrongModel) else f", when asked for {subject}"
                raise TeacherUnavailable(
                    f"The teacher's server {replica.server.url} {error}{when}. {advice}"
                ) from None
            raise
        finally:
            with self._lock:
                replica.in_flight -= 1
        with self._lock:
            replica.failures, self._down_since = 0, None
        return answer

    def _acquire(self) -> _Replica:
        """The least busy server that is not backing off. If all are, it waits for the first."""
        with self._lock:
            now = time.monotonic()
            replica = min(self._replicas, key=lambda r: (max(r.retry_at, now), r.in_flight, r.last_used))
            replica.in_flight, replica.last_used = replica.in_flight + 1, now
            delay = replica.retry_at - now
        if delay > 0:
            time.sleep(delay)
        return replica

    def _confirmed(self, replica: _Replica, request: Callable[[Server], T]) -> T:
        try:
            answer = request(replica.server)
        except (BadReply, Rejected):
            with suppress(Unreachable, BadReply, Rejected):  # If another model is the cause, say that.
                self._probe(replica)
            raise
        self._probe(replica)
        return answer

    def _probe(self, replica: _Replica) -> None:
        """One probe runs at a time, and the next serves all the answers that arrive meanwhile."""
        with self._lock:
            is_sender = replica.next_probe is None
            probe = replica.next_probe = replica.next_probe or Future()
        if is_sender:
            with replica.probing:
                with self._lock:
                    replica.next_probe = None
                try:
                    self._check_model(replica.server)
                except Exception as error:  # It is raised in each thread that waits for this probe.
                    probe.set_exception(error)
                else:
                    probe.set_result(None)
        probe.result()

    def _record_failure(self, replica: _Replica, error: ServerError, sent_at: float) -> float:
        """Returns since when no server has answered."""
        with self._lock:
            now = time.monotonic()
            is_first = replica.failures == 0
            if is_first or sent_at > replica.failed_at:  # Requests that failed together count once.
                delay = min(_LONGEST_DELAY, FIRST_DELAY * 2 ** min(replica.failures, 10))
                delay = max(delay * random.SystemRandom().uniform(0.5, 1), error.retry_after)
                replica.retry_at = now + min(delay, self._retry_seconds)
                replica.failures += 1
            replica.failed_at = now
            down_since = self._down_since = self._down_since or now
        if is_first and _is_temporary(error):
            logger.warning(f"the teacher's server {replica.server.url} {error}. Trying again.")
        return down_since

    def _reason_to_stop(self, error: ServerError, bad_replies: int, down_since: float) -> str | None:
        if isinstance(error, WrongModel):
            return (
                "No reply from after the last good probe was used. Start the teacher there as it was before."
            )
        if not _is_temporary(error):
            return "Check how it was started: `tt-ext check` prints the command."
        if bad_replies >= _BAD_REPLIES:
            return (
                f"All {bad_replies} replies were bad, and none was used. Check its log, or remove that row."
            )
        if (seconds := time.monotonic() - down_since) >= self._retry_seconds:
            return (
                f"That went on for {seconds:,.0f} seconds. Start it again, or allow more time with "
                "teacher_server.retry_minutes and teacher_server.timeout_seconds."
            )
        return None


def _is_temporary(error: ServerError) -> bool:
    # A proxy may answer 404 while the server behind it restarts.
    return isinstance(error, Unreachable | BadReply) or (isinstance(error, Rejected) and error.status == 404)

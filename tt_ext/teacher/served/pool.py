"""Spreads requests over the servers, retries them, and notices a server that comes back with another model."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.served.endpoint import BadReply, Rejected, ServerError, Unreachable, WrongModel
from tt_ext.teacher.served.protocols import Server
from tt_ext.utils.logging import logger

T = TypeVar("T")

FIRST_DELAY, _LONGEST_DELAY = 0.25, 15.0  # seconds
_BAD_REPLIES = 5  # to one request. A server that is up is unlikely to answer it better later.
# Behind a proxy, or with weights that are updated in place, a model changes with no new connection.
_RECHECK_SECONDS = 60.0


@dataclass(eq=False)
class _Replica:
    server: Server
    checked_at: float  # when the last probe that it passed was sent
    in_flight: int = 0
    last_used: float = 0.0
    failures: int = 0  # in a row
    failed_at: float = 0.0
    retry_at: float = 0.0
    checking: threading.Lock = field(default_factory=threading.Lock)


class ServerPool:
    """Safe to use from several threads."""

    def __init__(
        self,
        servers: Sequence[Server],
        check_model: Callable[[Server], None],
        retry_seconds: float,
        rank: int,
    ) -> None:
        """`check_model` raises `WrongModel` unless the server still gives what it gave in the proof."""
        # Each rank starts at another server. Rank 0 ran the proof, so the others have yet to check theirs.
        start, checked_at = rank % len(servers), time.monotonic() if rank == 0 else -_RECHECK_SECONDS
        self._replicas = [_Replica(server, checked_at) for server in (*servers[start:], *servers[:start])]
        self._check_model, self._retry_seconds = check_model, retry_seconds
        self._lock = threading.Lock()
        self._down_since: float | None = None  # the first failure since any server last answered well

    def call(self, request: Callable[[Server], T], subject: str) -> T:
        """Returns a checked server's answer, or raises `TeacherUnavailable`. `subject` is for messages."""
        first_failure, bad_replies = None, 0
        while True:
            replica = self._acquire()
            sent_at = time.monotonic()
            try:
                answer = request(replica.server)
                self._confirm(replica)
            except ServerError as error:
                bad_replies += isinstance(error, BadReply)
                first_failure = first_failure or time.monotonic()
                down_since = min(first_failure, self._record_failure(replica, error, sent_at))
                if advice := self._reason_to_stop(error, bad_replies, down_since):
                    raise TeacherUnavailable(
                        f"The teacher's server {replica.server.url} {error}, when asked for {subject}. {advice}"
                    ) from None
            else:
                self._record_success(replica)
                return answer
            finally:
                with self._lock:
                    replica.in_flight -= 1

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

    def _confirm(self, replica: _Replica) -> None:
        """Probes the server before its answer is used, if it may have restarted since the last probe.

        A restart can fall between two requests and fail neither, but it always ends their connection.
        """
        suspect_since = max(
            replica.server.endpoint.last_connected, replica.failed_at, time.monotonic() - _RECHECK_SECONDS
        )
        if replica.checked_at >= suspect_since:
            return
        with replica.checking:  # One probe serves all the answers that wait for it.
            if replica.checked_at < suspect_since:
                sent_at = time.monotonic()
                self._check_model(replica.server)
                # The probe may have opened a connection itself, which is no sign of a restart.
                replica.checked_at = max(sent_at, replica.server.endpoint.connected_in_this_thread)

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

    def _record_success(self, replica: _Replica) -> None:
        with self._lock:
            replica.failures, self._down_since = 0, None

    def _reason_to_stop(self, error: ServerError, bad_replies: int, down_since: float) -> str | None:
        if isinstance(error, WrongModel):
            return "Nothing from that model was used. Start the teacher there again."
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

"""How a run ends early: on a user's mistake, or on a signal."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import NoReturn

from tt_ext.errors import UserError
from tt_ext.runtime.world import launcher_store, under_launcher


class Stopped(UserError):
    """A signal ended the run, and its state is saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@contextmanager
def plain_errors() -> Iterator[None]:
    """Print a `UserError` once, however many ranks raise it, and exit with no traceback."""
    try:
        yield
    except UserError as error:
        _print_once(str(error) if isinstance(error, Stopped) else f"Error: {error}")
        _exit(error.exit_status)
    except KeyboardInterrupt:
        _print_once("Interrupted.")
        _exit(128 + signal.SIGINT)
    except Exception:
        # A collective breaks when a peer leaves; that peer has already said why.
        if _a_peer_has_explained():
            _exit(1)
        raise


class StopRequest:
    """Notes SIGTERM and Ctrl-C, so that the loop can save first. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number


def _print_once(message: str) -> None:
    if not under_launcher():
        print(message, file=sys.stderr)
        return
    try:
        store = launcher_store()
        if store.add("errors", 1) > 1:
            # The launcher kills every rank when one exits, so let the speaker finish.
            store.wait(["explained"], timedelta(seconds=10))
            return
    except RuntimeError:
        store = None  # The store went with its node: better twice than never.
    print(message, file=sys.stderr, flush=True)
    if store is not None:
        with suppress(RuntimeError):
            store.set("explained", "yes")


def _a_peer_has_explained() -> bool:
    with suppress(RuntimeError):
        return under_launcher() and launcher_store().add("errors", 0) > 0
    return False


def _exit(status: int) -> NoReturn:
    if under_launcher():
        # A process group's destructor may abort, or wait for ranks that are gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    raise SystemExit(status) from None

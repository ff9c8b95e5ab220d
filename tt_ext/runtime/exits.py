"""Ends a run early, on a `UserError` or a signal, with one message for the whole job."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from types import FrameType
from typing import NoReturn

from tt_ext.errors import UserError
from tt_ext.runtime.console import flush_output, print_error, print_traceback, tolerant_output
from tt_ext.runtime.launcher import ask_store, launcher_store, under_launcher
from tt_ext.runtime.logging import flush_warnings
from tt_ext.runtime.monitor import STOP_SIGNALS

_initial_parent_pid = os.getppid()


def _record_parent_after_fork() -> None:
    global _initial_parent_pid
    _initial_parent_pid = os.getppid()


os.register_at_fork(after_in_child=_record_parent_after_fork)  # torch's launcher can fork its ranks.


_is_command = ContextVar("is_command", default=False)


def is_command() -> bool:
    """Whether this is inside `plain_errors`. Otherwise the process is the caller's, and nothing may end it."""
    return _is_command.get()


class Stopped(UserError):
    """A signal ended the run, and its state is saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


@contextmanager
def plain_errors() -> Iterator[None]:
    """Print a `UserError` once, however many ranks raise it, and exit with no traceback."""
    token = _is_command.set(True)
    try:
        with tolerant_output():
            yield
            flush_warnings()
    except UserError as error:
        print_once(str(error) if isinstance(error, Stopped) else f"Error: {error}")
        _exit(error.exit_status)
    except KeyboardInterrupt:
        print_once("Interrupted.")
        _exit(128 + signal.SIGINT)
    except Exception as error:
        if not under_launcher():
            sys.excepthook = print_traceback
            raise
        # A collective fails when another rank exits. If that rank has printed its error, omit this traceback.
        if not ask_store(lambda: launcher_store().add("errors", 0), 0):
            print_traceback(type(error), error, None)
        _exit(1)
    finally:
        _is_command.reset(token)


class StopRequest:
    """Records a signal that asks the job to end, so that the training loop can save first.

    Further signals change nothing, except that a second Ctrl-C stops a run with no launcher at once.
    """

    def __init__(self) -> None:
        self._signal_number = 0
        self._was_interrupted = False

    @property
    def signal_number(self) -> int:
        """0 until a stop is requested."""
        # A signal that torchrun does not handle, such as SIGUSR1, kills it without reaching the ranks.
        # They notice because their parent process changes.
        if "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != _initial_parent_pid:
            return self._signal_number or int(signal.SIGHUP)
        return self._signal_number

    @signal_number.setter
    def signal_number(self, number: int) -> None:
        self._signal_number = number

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = filter(_asks_to_stop, STOP_SIGNALS) if on_main_thread else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                # None stands for a handler that native code installed, which Python cannot put back.
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # Under a launcher one SIGINT can arrive twice: from the scheduler, and passed on by torchrun.
        if number == signal.SIGINT and not under_launcher():
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True
        self._signal_number = self._signal_number or number


def _asks_to_stop(number: int) -> bool:
    handler = signal.getsignal(number)
    if number == signal.SIGALRM:  # With a handler, it is some library's own timer.
        return handler == signal.SIG_DFL
    return handler != signal.SIG_IGN  # An ignored signal, such as SIGHUP under nohup, stays ignored.


def print_once(message: str) -> None:
    """Prints why the job ends, unless another rank has printed it already."""
    if not under_launcher():
        print_error(message)
        return
    # If the store is unreachable, every rank prints: a duplicate is better than no message.
    num_errors = ask_store(lambda: launcher_store().add("errors", 1), None)
    if num_errors is not None and num_errors > 1:
        # The launcher kills every rank when one exits, so wait until the first has printed.
        ask_store(lambda: launcher_store().wait(["explained"], timedelta(seconds=10)), None)
        return
    print_error(message)
    if num_errors is not None:
        ask_store(lambda: launcher_store().add("explained", 1), None)


def _exit(status: int) -> NoReturn:
    flush_warnings()
    flush_output()
    if under_launcher():
        os._exit(status)  # A process group's destructor may abort, or wait for ranks that are gone.
    raise SystemExit(status) from None

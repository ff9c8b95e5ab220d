"""Lines, progress bars and tables on the terminal. A closed terminal never ends the job."""

import errno
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from tqdm import tqdm

from tt_ext.errors import without_url_users


class _TolerantStream:
    """A text stream whose writes do not fail when its pipe is closed, its terminal gone or its disk full."""

    def __init__(self, stream: Any) -> None:
        # None if the descriptor was closed before Python started.
        self.stream: Any = stream.stream if isinstance(stream, _TolerantStream) else stream

    def write(self, text: str) -> int:
        self._call("write", text)
        return len(text)

    def flush(self) -> None:
        self._call("flush")

    def isatty(self) -> bool:
        return bool(self._call("isatty"))

    def flush_or_discard(self) -> None:
        self._call("flush", is_last=True)

    def _call(self, method: str, *arguments: str, is_last: bool = False) -> Any:
        if self.stream is None or getattr(self.stream, "closed", False):
            return None
        try:
            return getattr(self.stream, method)(*arguments)
        except OSError as error:
            # A full disk may recover, so its text stays buffered. Otherwise redirect the stream to /dev/null,
            # because Python exits with status 120 if its final flush fails.
            if is_last or error.errno in (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET):
                with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self.stream.fileno())
            return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    # tqdm compares streams to learn which bars a printed line would overwrite.
    def __eq__(self, other: object) -> bool:
        return self.stream is _TolerantStream(other).stream or bool(other == self.stream)

    def __hash__(self) -> int:
        return hash(self.stream)


@contextmanager
def tolerant_output() -> Iterator[None]:
    """Also ignores write errors in what other libraries and the user's components print."""
    stdout: Any = _TolerantStream(sys.stdout)
    stderr: Any = _TolerantStream(sys.stderr)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):
            yield
    finally:
        flush_output()


def print_error(message: str) -> None:
    # Not through tqdm: the watchdog prints here while the main thread may be stuck holding tqdm's lock.
    _write_line(message, sys.stderr)


def print_traceback(_kind: object, error: BaseException, _traceback: TracebackType | None) -> None:
    """A `sys.excepthook` that escapes control characters, since a message may quote the user's data."""
    prefix = f"[rank{rank_name()}]: " if "RANK" in os.environ else ""
    lines = "".join(traceback.format_exception(error)).rstrip("\n").split("\n")
    print_error("\n".join(prefix + line for line in lines))


def flush_output() -> None:
    """Call this before the process exits. It discards what cannot be written."""
    for stream in (sys.stdout, sys.stderr):
        _TolerantStream(stream).flush_or_discard()


def printable(text: str, encoding: str = "utf-8") -> str:
    """What may be shown on a terminal, or end up in a job's log."""
    return escape_controls(without_url_users(text), encoding)


def escape_controls(text: str, encoding: str = "utf-8") -> str:
    """Escapes terminal control characters, and characters that `encoding` cannot represent."""
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def progress(description: str, **options: Any) -> tqdm:
    stream = _TolerantStream(sys.stderr)
    # A log file keeps every redraw, so redraw seldom there.
    interval = 0.2 if stream.isatty() else 10
    return tqdm(
        desc=printable(description),
        file=stream,
        disable=rank_name() != "0" or stream.stream is None or getattr(stream, "closed", False),
        dynamic_ncols=True,
        mininterval=interval,
        **options,
    )


def rank_name() -> str:
    return os.environ.get("RANK", "0")


def print_line(message: str) -> None:
    if rank_name() != "0":  # Only rank 0 has a progress bar to clear.
        _write_line(message, sys.stdout)
        return
    with tqdm.external_write_mode():
        _write_line(message, sys.stdout)


def _write_line(message: str, stream: Any) -> None:
    tolerant = _TolerantStream(stream)
    tolerant.write(printable(message, getattr(stream, "encoding", None) or "utf-8") + "\n")
    tolerant.flush()


def size_in_words(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size / 1e3:.1f} kB"


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    lines = [columns, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

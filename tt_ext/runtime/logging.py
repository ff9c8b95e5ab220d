"""The `tt_ext` logger. Rank 0 prints its messages, and a warning from any rank is shown once."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING

from tt_ext.runtime.console import print_line, rank_name

if TYPE_CHECKING:
    from tt_ext.runtime.launcher import RankWarnings


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, rank = self.format(record), rank_name()
        if record.levelno < logging.WARNING:
            if rank == "0":
                print_line(message)
        elif warnings := _rank_warnings():
            warnings.warn(message)
        else:
            print_line(f"Warning: {message}" if rank == "0" else f"Warning (rank {rank}): {message}")


# It has a handler from the start, because torchtune's recipes use our components with no set-up call.
logger = logging.getLogger("tt_ext")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


@contextmanager
def captured_logs() -> Iterator[list[logging.LogRecord]]:
    """Collects what is logged inside the block, and prints none of it."""
    collector, handlers = BufferingHandler(capacity=sys.maxsize), logger.handlers
    logger.handlers = [collector]
    try:
        yield collector.buffer
    finally:
        logger.handlers = handlers


def flush_warnings() -> None:
    """Prints the warnings that were delayed for deduplication across ranks."""
    if warnings := _rank_warnings():
        warnings.flush()


def _rank_warnings() -> "RankWarnings | None":
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    # Imported here because they import torch, which `tt-ext ls` must not wait for.
    from tt_ext.runtime import launcher

    return launcher.of_this_rank(print_line) if launcher.under_launcher() else None

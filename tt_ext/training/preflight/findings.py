"""The result of one check, as data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tt_ext.errors import UserError
from tt_ext.runtime.logging import captured_logs, logger


@dataclass(frozen=True)
class Finding:
    name: str
    records: list[logging.LogRecord] = field(default_factory=list)  # what the check logged
    error: UserError | None = None
    skipped_for: str | None = None  # the failed check that this one builds on

    @property
    def status(self) -> Literal["ok", "warning", "failed", "skipped"]:
        if self.skipped_for is not None:
            return "skipped"
        if self.error is not None:
            return "failed"
        return "warning" if any(record.levelno >= logging.WARNING for record in self.records) else "ok"

    @property
    def detail(self) -> str:
        if self.skipped_for is not None:
            return f"It needs the '{self.skipped_for}' check to pass."
        lines = [
            ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
            for record in self.records
        ]
        return "\n".join(lines if self.error is None else [*lines, str(self.error)])


def run_check(name: str, check: Callable[[], None]) -> Finding:
    """A check logs what it finds, and raises `UserError` to fail. Nothing is printed."""
    with captured_logs() as records:
        try:
            check()
        except UserError as error:
            return Finding(name, records, error)
    return Finding(name, records)


def log_or_raise(finding: Finding) -> None:
    for record in finding.records:
        logger.handle(record)
    if finding.error is not None:
        raise finding.error

"""`tt-ext report`."""

from pathlib import Path

from tt_ext.report.page import write_report
from tt_ext.utils.logging import logger


def report(folders: list[Path], output: Path | None) -> None:
    logger.info(f"The report is in {write_report(folders, output)}")

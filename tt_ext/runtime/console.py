"""What the user reads. Only the first rank speaks."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_rank():
        tqdm.write(_printable(message), file=sys.stdout)
        sys.stdout.flush()


def warn(message: str) -> None:
    say(f"Warning: {message}")


def _printable(text: str) -> str:
    """Text from a data file must not steer the terminal, nor fail in its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text.encode(encoding, "backslashreplace").decode(encoding)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def progress(description: str, **options: Any) -> tqdm:
    # A log file keeps every redraw, so redraw seldom there.
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=description, disable=not _is_first_rank(), dynamic_ncols=True, mininterval=interval, **options
    )


def size_in_words(size: float) -> str:
    unit, scale = next(
        ((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if size >= s), ("kB", 1e3)
    )
    return f"{size / scale:.1f} {unit}"


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    lines = [columns, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

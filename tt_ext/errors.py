"""The errors that end a run with a message and no traceback."""

import difflib
import re
from collections.abc import Iterable

# The first alternative matches a password with an unescaped `/`, `?` or `#`. Its lookahead excludes host:port.
_URL_USER = re.compile(r"(?<=://)([^\s/?#:@\[]*:(?!\d+[/?#])\S{0,2000}|[^\s/?#]*)@")


class UserError(Exception):
    """A mistake in the user's input. The message gives the cause and how to fix it."""

    exit_status = 1

    def __str__(self) -> str:
        return without_url_users(super().__str__())  # A message may quote a setting that could not be read.


def without_url_users(text: str) -> str:
    """Removes the user and password from every URL in the text."""
    return _URL_USER.sub("<removed>@", text)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them all when none is near."""
    names = sorted(choices)
    nearest = [name for name in names if name.lower() == wrong.lower()]
    nearest += difflib.get_close_matches(wrong, names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in a `UserError`."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__

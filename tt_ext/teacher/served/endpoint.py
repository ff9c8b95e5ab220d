"""HTTP requests to one URL, and the kinds of failure that they can end in."""

import base64
import logging
import os
import re
import ssl
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import httpx
import pydantic_core

from tt_ext.errors import UserError, first_line

API_KEY_VARIABLE = "TT_EXT_TEACHER_API_KEY"
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # All three servers close an idle connection after 5, which could race with a request.
_RETRIED_STATUSES = (408, 425, 429)
# llama.cpp reports a prompt that exceeds its batch size as a 500, which no retry can mend.
_TOO_LONG = re.compile(
    r"too large to process|exceeds? .*(context|allowed length)|maximum (context|model) length", re.IGNORECASE
)


class ServerError(Exception):
    """Its message completes a sentence that starts with the server's URL."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class Unreachable(ServerError):
    """No answer, or one that says to try again."""


class Rejected(ServerError):
    """The server will not take this request, however often it is sent."""


class TooLong(Rejected):
    """The prompt does not fit the server's context."""


class BadReply(ServerError):
    """The reply is short, malformed or not finite."""


class WrongModel(ServerError):
    """The server does not run the teacher."""


class Endpoint:
    """Safe to use from several threads. `url` is without any user and password, so it can be printed."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        parsed = _parse(url)
        # The OpenAI client's base URL ends in /v1, but most of the routes used here are beside it.
        path = parsed.path.rstrip("/").removesuffix("/v1")
        self.url = str(parsed.copy_with(userinfo=b"", path=path)).rstrip("/")
        self.port = parsed.port  # None if it is the scheme's default
        self.last_connected = 0.0  # when the newest connection was opened, by `time.monotonic`
        self._thread = threading.local()
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{API_KEY_VARIABLE} holds characters that HTTP cannot send. Set it again.")
        if key and parsed.userinfo:
            raise UserError(
                f"teacher_url has a user and password, and {API_KEY_VARIABLE} is set. "
                "HTTP can send only one of them: remove the other."
            )
        self._secrets = [secret for secret in (key, parsed.password) if secret]
        if parsed.password:
            self._secrets.append(base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode())
        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs every request at INFO.
        # No redirect is followed and no proxy is taken from the environment, so the key goes to this URL only.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            auth=(parsed.username, parsed.password) if parsed.userinfo else None,
            timeout=httpx.Timeout(timeout_seconds, connect=min(timeout_seconds, _CONNECT_SECONDS)),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS),
            verify=ssl.create_default_context(),
            follow_redirects=False,
            trust_env=False,
        )
        weakref.finalize(self, self._client.close).atexit = False

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON reply to a POST of `body`, or to a GET if there is none."""
        method = "GET" if body is None else "POST"
        try:
            reply = self._client.request(
                method, self.url + path, json=body, extensions={"trace": self._trace}
            )
        except httpx.TimeoutException as error:
            raise Unreachable(f"did not answer in time ({type(error).__name__})") from None
        except httpx.HTTPError as error:
            raise Unreachable(f"cannot be reached ({self.quote(first_line(error))})") from None
        if reply.status_code != 200:
            raise self._error_for(reply, path)
        try:
            return pydantic_core.from_json(reply.content)
        except ValueError:
            raise BadReply(f"answered {path} with something that is not JSON") from None

    @property
    def connected_in_this_thread(self) -> float:
        return getattr(self._thread, "connected", 0.0)

    def quote(self, text: object) -> str:
        """A server's own text, as one short line with no secret and no control character."""
        line = str(text)
        for secret in self._secrets:
            line = line.replace(secret, "<removed>")
        return " ".join("".join(c if c.isprintable() else " " for c in line).split())[:300]

    def _error_for(self, reply: httpx.Response, path: str) -> ServerError:
        status, detail = reply.status_code, reply.text
        with suppress(ValueError, LookupError, TypeError):
            detail = reply.json()["error"]["message"]
        message = f"answered {path} with {status} ({self.quote(detail) or reply.reason_phrase})"
        if status in (401, 403):
            return Rejected(f"{message}. Put its API key in the variable {API_KEY_VARIABLE}", status)
        if reply.is_redirect:
            return Rejected(f"{message}. Redirects are not followed: give the final URL", status)
        if _TOO_LONG.search(str(detail)):
            return TooLong(f"has a context that is too short: it {message}", status)
        if status in _RETRIED_STATUSES or (status >= 500 and status != 501):
            seconds = reply.headers.get("retry-after", "")
            return Unreachable(message, status, float(seconds) if seconds.isdecimal() else 0.0)
        return Rejected(message, status)

    def _trace(self, event: str, _info: object) -> None:
        if event == "connection.connect_tcp.complete":
            self.last_connected = self._thread.connected = time.monotonic()


def _parse(url: str) -> httpx.URL:
    """The error does not quote the URL, since a password in a malformed one cannot be found."""
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
        is_plain = not (parsed.query or parsed.fragment or "@" in parsed.path)
        if parsed.scheme in ("http", "https") and parsed.host and is_plain:
            return parsed
    raise UserError(
        "teacher_url must look like http://HOST:PORT or https://HOST/PATH, with no query. "
        f"Percent-encode a password in it, or put an API key in the variable {API_KEY_VARIABLE}."
    )

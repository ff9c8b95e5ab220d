"""HTTP requests to one URL, and the kinds of failure that they can end in."""

import asyncio
import base64
import functools
import logging
import os
import re
import ssl
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import pydantic_core

from tt_ext.config.blocks import API_KEY_VARIABLE
from tt_ext.config.secrets import REMOVED, any_spelling_of
from tt_ext.errors import UserError

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # All three servers close an idle connection after 5, which could race with a request.
_TIMEOUT_KEYS = {
    "teacher_url": "teacher_server.timeout_seconds",
    "on_policy.url": "on_policy.timeout_seconds",
}
_RETRIED_STATUSES = (408, 425, 429)
# llama.cpp reports a prompt that exceeds its batch size as a 500, which no retry can mend.
_TOO_LONG = re.compile(
    r"too large to process|exceeds? .*(context|allowed length)|maximum (context|model) length"
    r"|greater than max_model_len|longer than the (maximum|model's context|KV cache)",
    re.IGNORECASE,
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

    def __init__(
        self,
        url: str,
        timeout_seconds: float,
        key_variable: str = API_KEY_VARIABLE,
        setting: str = "teacher_url",
        socket: Path | None = None,
    ) -> None:
        """`setting` is the config key that holds the URL, for messages. A Unix `socket` replaces the URL's host."""
        parsed, self._key_variable = _parse(url, key_variable, setting), key_variable
        self._timeout_hint = f" ({_TIMEOUT_KEYS[setting]})" if setting in _TIMEOUT_KEYS else ""
        # The OpenAI client's base URL ends in /v1, but most of the routes used here are beside it.
        path = parsed.path.rstrip("/").removesuffix("/v1")
        self.url = str(parsed.copy_with(userinfo=b"", path=path)).rstrip("/")
        self.port = parsed.port  # None if it is the scheme's default
        self.is_local = parsed.host in ("127.0.0.1", "localhost", "::1")
        self._timeout_seconds = timeout_seconds
        key = os.environ.get(key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{key_variable} holds characters that HTTP cannot send. Set it again.")
        if key and parsed.userinfo:
            raise UserError(
                f"{setting} has a user and password, and {key_variable} is set. "
                "HTTP can send only one of them: remove the other."
            )
        # With no password, the user's name is a token.
        secrets = [key or parsed.password or parsed.username]
        if parsed.userinfo:
            secrets.append(f"{parsed.username}:{parsed.password}")
        secrets += [base64.b64encode(secret.encode()).decode().rstrip("=") for secret in secrets]
        self._secrets = any_spelling_of(secrets)
        for library in ("httpx", "httpcore"):  # They log every request, and the headers of its reply.
            logging.getLogger(library).setLevel(logging.WARNING)
        limits = httpx.Limits(max_connections=None, keepalive_expiry=_IDLE_SECONDS)
        # No redirect is followed and no proxy is taken from the environment, so the key goes to this URL only.
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            auth=(parsed.username, parsed.password) if parsed.userinfo else None,
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=limits,
            transport=None if socket is None else httpx.AsyncHTTPTransport(uds=str(socket), limits=limits),
            verify=ssl.create_default_context(),
            follow_redirects=False,
            trust_env=False,
        )
        self._loop = _event_loop(os.getpid())
        weakref.finalize(self, _close, self._client, self._loop).atexit = False

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON reply to a POST of `body`, or to a GET if there is none."""
        return self.json_of(self.start(path, body), path)

    def start(
        self, path: str, body: dict[str, Any] | None = None, has_time_limit: bool = True
    ) -> Future[httpx.Response]:
        """Sends the request, and does not wait. To cancel the result closes its connection."""
        method = "GET" if body is None else "POST"
        request = self._client.build_request(method, self.url + path, json=body)
        # httpx's own time-outs are for one read, so they never end a reply that comes a byte at a time.
        sending = asyncio.wait_for(
            self._client.send(request), self._timeout_seconds if has_time_limit else None
        )
        return asyncio.run_coroutine_threadsafe(sending, self._loop)

    def json_of(self, started: Future[httpx.Response], path: str) -> Any:
        content = self.content_of(started, path)
        try:
            return pydantic_core.from_json(content)
        except ValueError:
            raise BadReply(f"answered {path} with something that is not JSON") from None

    def content_of(self, started: Future[httpx.Response], path: str) -> bytes:
        try:
            reply = started.result()
        except TimeoutError:
            limit = f"{self._timeout_seconds:g} seconds{self._timeout_hint}"
            raise Unreachable(f"gave no whole reply within {limit}") from None
        except (httpx.HTTPError, OSError) as error:
            cause = _first_cause(error)
            kind = Rejected if isinstance(cause, ssl.SSLCertVerificationError) else Unreachable
            text = "connection refused" if isinstance(cause, ConnectionRefusedError) else self.quote(cause)
            raise kind(f"cannot be reached ({text or type(error).__name__})") from None
        if reply.status_code != 200:
            raise self._error_for(reply, path)
        return reply.content

    def quote(self, text: object) -> str:
        """A server's own text, as one short line with no secret and no control character."""
        line = self._secrets.sub(REMOVED, str(text))
        return " ".join("".join(c if c.isprintable() else " " for c in line).split())[:300]

    def _error_for(self, reply: httpx.Response, path: str) -> ServerError:
        status, detail = reply.status_code, reply.text
        with suppress(ValueError, LookupError, TypeError):
            detail = reply.json()["error"]["message"]
        message = f"answered {path} with {status} ({self.quote(detail or reply.reason_phrase)})"
        if status in (401, 403):
            return Rejected(f"{message}. Put its API key in the variable {self._key_variable}", status)
        if reply.is_redirect:
            return Rejected(f"{message}. Redirects are not followed: give the final URL", status)
        if _TOO_LONG.search(str(detail)):
            return TooLong(f"has a context that is too short: it {message}", status)
        if status in _RETRIED_STATUSES or (status >= 500 and status != 501):
            seconds = reply.headers.get("retry-after", "")
            return Unreachable(message, status, float(seconds) if seconds.isdecimal() else 0.0)
        return Rejected(message, status)


@functools.cache
def _event_loop(_process_id: int) -> asyncio.AbstractEventLoop:
    """It runs the requests of all threads. A forked process needs its own, since no thread survives a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="teacher requests", daemon=True).start()
    return loop


def _close(client: httpx.AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
    if loop is _event_loop(os.getpid()):
        asyncio.run_coroutine_threadsafe(client.aclose(), loop)


def _first_cause(error: BaseException) -> BaseException:
    """The system's error, which httpx wraps in several of its own that may have no text."""
    cause = error.__cause__ or error.__context__
    return (
        _first_cause(cause) if isinstance(cause, Exception) and not isinstance(error, ssl.SSLError) else error
    )


def _parse(url: str, key_variable: str, setting: str) -> httpx.URL:
    """The error does not quote the URL, since a password in a malformed one cannot be found."""
    with suppress(httpx.InvalidURL, ValueError):
        parsed = httpx.URL(url)
        is_plain = not (parsed.query or parsed.fragment or "@" in parsed.path)
        if parsed.scheme in ("http", "https") and parsed.host and is_plain:
            return parsed
    raise UserError(
        f"{setting} must look like http://HOST:PORT or https://HOST/PATH, with no query. "
        f"Percent-encode a password in it, or put an API key in the variable {key_variable}."
    )

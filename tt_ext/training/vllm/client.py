"""The requests that give a vLLM server weights, and take samples from it. Each failure is a `ServerError`."""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tt_ext.generation.interface import Request, SamplingParams
from tt_ext.teacher.served.endpoint import BadReply, Endpoint, Rejected, ServerError, Unreachable

API_KEY_VARIABLE = "TT_EXT_STUDENT_API_KEY"
AS_STARTED = "default"  # vLLM's name for the version of the weights that it began with
ADAPTER, MERGED = "tt_ext-adapter-", "tt_ext-merged-"  # Our versions begin with one of these.

_COMPLETIONS = "/v1/completions"
_POLL_SECONDS = 0.2
_MAX_BANNED = 1024  # vLLM's limit on `logit_bias`
_TOKEN_COUNTS = re.compile(rb"^vllm:(?:generation|prompt)_tokens_total\S* .*$", re.MULTILINE)


class NotFinite(ServerError):
    """The logits on the server are not finite, or so large that no token can be banned."""


class Interrupted(ServerError):
    """The run no longer waits for the server."""


class Description(NamedTuple):
    name: str  # of its model, in requests
    root: str  # the folder or hub id that it was started with
    context: int
    # vLLM cannot give its settings where it finds no pip, and these are then None.
    dtype: torch.dtype | None = None
    model_config: dict[str, Any] | None = None
    max_lora_rank: int | None = None  # 0 without `--enable-lora`
    is_on_cpu: bool = False


@dataclass(eq=False)
class Sample:
    request: Request
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # of `tokens`, before the temperature and any ban
    stopped: bool = False
    banned: set[int] = field(default_factory=set)


class VllmClient:
    def __init__(self, endpoint: Endpoint, timeout_seconds: float) -> None:
        self.endpoint, self.timeout_seconds = endpoint, timeout_seconds
        self.should_stop: Callable[[], bool] = lambda: False

    def describe(self) -> Description:
        with _parsing("/v1/models"):
            card = next(x for x in self._get("/v1/models")["data"] if not x.get("parent"))
            if card.get("owned_by") != "vllm":
                raise Rejected("is not vLLM")
            found = Description(card["id"], card["root"], int(card["max_model_len"]))
        try:
            config = self._get("/server_info?config_format=json")["vllm_config"]
            model = config["model_config"]
            dtype = getattr(torch, model["dtype"].removeprefix("torch."))
            rank = (config["lora_config"] or {}).get("max_lora_rank", 0)
            is_on_cpu = config.get("device_config", {}).get("device_type") == "cpu"
        except ServerError as error:
            if error.status is None:
                raise
            return found
        except (LookupError, TypeError, AttributeError):
            return found
        return found._replace(dtype=dtype, model_config=model, max_lora_rank=rank, is_on_cpu=is_on_cpu)

    def version(self) -> str:
        """Of its weights. A restart sets it back to `AS_STARTED`."""
        with _parsing("/weight_info"):
            return str(self._get("/weight_info")["weight_version"])

    def check_health(self) -> None:
        self.endpoint.content_of(self._reply("/health"), "/health")

    def load(self, folder: Path, version: str) -> None:
        if version.startswith(ADAPTER):
            self._post("/v1/load_lora_adapter", {"lora_name": version, "lora_path": str(folder)})
        else:
            # First, so that no later run takes half-replaced weights for those of the checkpoint.
            self._post("/update_weight_version", {"new_version": f"{MERGED}loading"})
            self._post(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            )
            # A server that has restarted since then has the checkpoint's weights, and must not get the new version.
            self.check_version(f"{MERGED}loading")
        self._post("/update_weight_version", {"new_version": version})

    def check_version(self, version: str) -> None:
        if self.version() != version:
            raise Unreachable(
                "no longer has the weights that it was sent: it has restarted, or another run uses it"
            )

    def drop_requests_and_adapters(self) -> None:
        """vLLM reads an adapter's files again for a request that is left over, and its engine dies if they are gone."""
        with _parsing("/v1/models"):
            names = [card["id"] for card in self._get("/v1/models")["data"]]
        for name in names:
            if name.startswith(ADAPTER):
                self._post("/v1/unload_lora_adapter", {"lora_name": name})
        self._post("/abort_requests", {})

    def sleep(self) -> None:
        """Moves its weights to the host, and frees its KV cache."""
        self._post("/sleep?level=1", {})

    def wake_up(self) -> None:
        self._post("/wake_up", {})

    def sample(
        self,
        server: Description,
        version: str,
        requests: Sequence[Request],
        params: SamplingParams,
        forbidden: frozenset[int],
        batch_size: int,
        should_stop: Callable[[], bool],
    ) -> list[Sample]:
        """In the order of the requests, all from the weights of `version`, and with no token of `forbidden`."""
        if not requests:
            return []
        self.check_version(version)
        # Only a prompt that fills all of the model's positions loses a token.
        samples = [Sample(request, request.tokens[1 - server.context :].tolist()) for request in requests]
        # The longest first, so that the last ones to run are short.
        waiting = iter(sorted(samples, key=lambda sample: -_room(sample, server)))
        running: dict[Future[Any], Sample] = {}
        progress = _Progress(self.endpoint, self.timeout_seconds)

        def start(sample: Sample) -> None:
            body = _body(sample, params, _room(sample, server), version)
            body["model"] = version if version.startswith(ADAPTER) else server.name
            running[self.endpoint.start(_COMPLETIONS, body, has_time_limit=False)] = sample

        try:
            while True:
                for sample in itertools.islice(waiting, batch_size - len(running)):
                    start(sample)
                if not running:
                    break
                if should_stop():
                    raise Interrupted("was still sampling")
                done, _ = wait(running, _POLL_SECONDS, FIRST_COMPLETED)
                progress.check(has_reply=bool(done))
                for reply in done:
                    sample = running.pop(reply)
                    _extend(sample, *self._tokens_of(reply, _room(sample, server)), params, forbidden)
                    if not sample.stopped and _room(sample, server):
                        start(sample)
        finally:
            progress.close()
            for reply in running:
                reply.cancel()  # vLLM drops a request whose connection closes.
        self.check_version(version)
        return samples

    def _tokens_of(self, reply: Future[Any], most: int) -> tuple[list[int], list[float]]:
        try:
            with _parsing(_COMPLETIONS):
                (choice,) = self.endpoint.json_of(reply, _COMPLETIONS)["choices"]
                tokens, values = list(map(int, choice["token_ids"])), choice["logprobs"]["token_logprobs"]
                log_probs = [math.nan if value is None else float(value) for value in values]
        except ServerError as error:
            if "not JSON compliant" not in str(error):
                raise
            tokens, log_probs = [], [math.nan]
        if not all(map(math.isfinite, log_probs)):
            raise NotFinite("has logits that are not finite")
        if not 0 < len(tokens) <= most or len(log_probs) != len(tokens) or min(tokens) < 0:
            raise BadReply(f"returned {len(tokens):,} tokens and {len(log_probs):,} log-probabilities")
        return tokens, log_probs

    def _post(self, path: str, body: dict[str, Any]) -> None:
        self.endpoint.content_of(self._reply(path, body), path)

    def _get(self, path: str) -> Any:
        return self.endpoint.json_of(self._reply(path), path)

    def _reply(self, path: str, body: dict[str, Any] | None = None) -> Future[Any]:
        """A job that is preempted has less time left to save than a stalled request takes to time out."""
        reply = self.endpoint.start(path, body)
        while not wait([reply], _POLL_SECONDS).done:
            if self.should_stop():
                reply.cancel()
                raise Interrupted(f"had not answered {path}")
        return reply


class _Progress:
    """A long answer can wait in vLLM's queue for any time, so only a server that computes no token has stalled."""

    def __init__(self, endpoint: Endpoint, timeout_seconds: float) -> None:
        self.endpoint, self.timeout_seconds = endpoint, timeout_seconds
        self._moved_at = self._asked_at = time.monotonic()
        self._counts: list[bytes] | None = None
        self._reply: Future[Any] | None = None

    def check(self, has_reply: bool) -> None:
        now = time.monotonic()
        if has_reply:
            self._moved_at = self._asked_at = now
        if self._reply is not None and self._reply.done():
            with suppress(ServerError):
                counts = _TOKEN_COUNTS.findall(self.endpoint.content_of(self._reply, "/metrics"))
                self._moved_at = self._moved_at if self._counts in (None, counts) else now
                self._counts = counts
            self._reply = None
        if now - self._moved_at > self.timeout_seconds:
            raise Unreachable(
                f"has sampled nothing for {self.timeout_seconds:g} seconds (on_policy.timeout_seconds)"
            )
        if self._reply is None and now - self._asked_at > self.timeout_seconds / 8:
            self._reply, self._asked_at = self.endpoint.start("/metrics"), now

    def close(self) -> None:
        if self._reply is not None:
            self._reply.cancel()


def _room(sample: Sample, server: Description) -> int:
    return min(sample.request.max_new_tokens, server.context - len(sample.prompt)) - len(sample.tokens)


def _body(sample: Sample, params: SamplingParams, max_tokens: int, version: str) -> dict[str, Any]:
    # A sample that is continued needs new random numbers.
    entropy = [*np.atleast_1d(sample.request.seed).tolist(), len(sample.tokens), len(sample.banned)]
    return {
        "prompt": sample.prompt + sample.tokens,
        "add_special_tokens": False,
        "max_tokens": max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        # Any of these that a request leaves out comes from the model's generation_config.json.
        **{
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        },
        "seed": int(np.random.SeedSequence(entropy).generate_state(1)[0]),
        "ignore_eos": True,
        "stop_token_ids": sorted(params.stop_ids),
        "logit_bias": dict.fromkeys(map(str, sorted(sample.banned)), -100) or None,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        # New weights do not empty the prefix cache, and a request to empty it can be refused.
        "cache_salt": version,
    }


def _extend(
    sample: Sample,
    tokens: list[int],
    log_probs: list[float],
    params: SamplingParams,
    forbidden: frozenset[int],
) -> None:
    """vLLM takes no long list of allowed ids. To draw again without a forbidden one gives the same distribution."""
    for token, log_prob in zip(tokens, log_probs, strict=True):
        if token in forbidden:
            if token in sample.banned or len(sample.banned) == _MAX_BANNED:
                raise NotFinite("keeps sampling tokens that the teacher does not have")
            sample.banned |= forbidden if len(forbidden) <= _MAX_BANNED else {token}
            return
        sample.tokens.append(token)
        sample.log_probs.append(log_prob)
        if token in params.stop_ids:
            sample.stopped = True
            return


@contextmanager
def _parsing(path: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration):
        raise BadReply(f"answered {path} in a form that vLLM does not use") from None

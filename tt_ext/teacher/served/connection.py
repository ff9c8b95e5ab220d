"""Before step 1: finds out what each server is and offers, and checks that it runs the teacher."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np
import tenacity
from torch import Tensor

from tt_ext.config.blocks import TeacherConfig
from tt_ext.errors import UserError
from tt_ext.runtime.console import print_error, rank_name
from tt_ext.runtime.hub import is_gguf
from tt_ext.runtime.logging import logger
from tt_ext.teacher.served import pool, verification
from tt_ext.teacher.served.checkpoint import FinalNorm, TeacherCheckpoint
from tt_ext.teacher.served.endpoint import (
    BadReply,
    Endpoint,
    Rejected,
    ServerError,
    TooLong,
    Unreachable,
    WrongModel,
)
from tt_ext.teacher.served.protocols import (
    SERVER_TYPES,
    VLLM_MAX_LOG_PROBS,
    Launch,
    LlamaCpp,
    Sampling,
    Server,
    checked_states,
    checked_top_tokens,
    detect,
)
from tt_ext.teacher.served.verification import Probe, ServerFingerprint
from tt_ext.teacher.vocabulary import FROM_GGUF, read_vocabulary

T = TypeVar("T")

_PROBE_TOKENS = 64
SPARE_CONTEXT = 8  # SGLang keeps a few positions of its context for itself.


@dataclasses.dataclass(frozen=True)
class Verification:
    probe: Probe
    fingerprints: dict[str, ServerFingerprint]  # by URL
    top_k: int | None  # None unless the teacher's outputs are its top tokens

    def check(self, server: Server) -> None:
        self.probe.check(server, self.fingerprints[server.url])


class Connection:
    """Every failure here is a `UserError` that names the URL, and ends with the command to start the server."""

    def __init__(
        self,
        urls: Sequence[str],
        config: TeacherConfig,
        checkpoint: TeacherCheckpoint,
        length: int,
        generates: bool,
    ) -> None:
        """`length` is that of the longest document, as far as it is known yet.

        With `generates`, the teacher will do nothing else, and `length` includes the longest answer.
        """
        settings = config.server
        self.settings, self.checkpoint, self.length, self.generates = settings, checkpoint, length, generates
        self.label = checkpoint.profile.label
        self.servers: list[Server] = []
        self._top_k = settings.top_k  # for the start command
        server_types = [LlamaCpp] if is_gguf(self.label) else list(SERVER_TYPES.values())
        for url in dict.fromkeys(urls):
            endpoint = Endpoint(url, settings.timeout_seconds, config.api_key_variable)
            with self._refusing(endpoint, server_types):
                request = functools.partial(detect, endpoint, settings.model)
                self.servers.append(self._retrying(endpoint, request, server_types))

    def verify(self, top_k: int | None) -> Verification:
        """`top_k` is the k to fall back to."""
        self._vocabulary = read_vocabulary(self.checkpoint.profile.folder)
        k = min(top_k or self.settings.top_k or VLLM_MAX_LOG_PROBS, self.checkpoint.profile.vocab_size)
        self._top_k = self.settings.top_k and k
        first, probe = self.servers[0], None
        fingerprints: dict[str, ServerFingerprint] = {}
        for server in self.servers:
            with self._refusing(server.endpoint, [type(server)]):
                compared = self._asking(server, self._check_vocabulary)
                probe = probe or self._asking(server, self._choose_probe)
                # Taken first, so that a model that is put in place after the checks is not the one that is kept.
                fingerprint = fingerprints[server.url] = self._asking(server, probe.fingerprint)
                if probe.form == "hidden states":
                    compared += self._asking(server, self._check_states, probe.tokens)
                elif not self.generates:
                    self._top_k = k
                    self._asking(server, self._check_top_k, probe.tokens, k)
                expected = fingerprints[first.url].answer
                if difference := expected.difference(fingerprint.answer, expected.limits.most):
                    raise UserError(
                        f"The servers {first.url} and {server.url} do not run the same model: compared with the "
                        f"first, {difference}. Start both alike, or remove one from teacher_url."
                    )
                if fingerprint.answer.is_half and self.checkpoint.is_fp32:
                    raise ServerError(
                        f"computes in half precision, which rounds the fp32 weights of {self.label} and can undo "
                        "a fine-tune. To learn from a rounded or quantized copy, name that copy as the teacher"
                    )
                self._check_name(server, compared)
        assert probe is not None
        return Verification(
            probe, fingerprints, k if probe.form == "top tokens" and not self.generates else None
        )

    def check_context(self, length: int, probe: Probe) -> None:
        """Sends a prompt of that length, since llama.cpp does not tell the batch size that limits it."""
        self.length, tokens = length, np.resize(probe.tokens, length).tolist()

        def request(server: Server) -> None:
            if probe.form == "hidden states":
                checked_states(server, tokens[:-1], self.checkpoint.hidden_size)
            else:
                checked_top_tokens(server, tokens, 1)

        for server in self.servers:
            with self._refusing(server.endpoint, [type(server)]):
                try:
                    self._asking(server, request)
                except (Rejected, BadReply) as error:
                    cause = "" if isinstance(error, TooLong) else "may have a context that is too short: it "
                    raise ServerError(
                        f"{cause}{error}. The longest document has {length:,} tokens. Lower "
                        "tokenizer.max_seq_len, or give the server a longer context"
                    ) from None

    def can_generate(self, tokens: list[int]) -> bool:
        for server in self.servers:
            with self._refusing(server.endpoint, [type(server)]):
                try:
                    self._asking(server, lambda each: each.complete(tokens, Sampling(1, 0.0, 1.0, seed=0)))
                except Rejected as error:
                    if error.status in (401, 403):
                        raise
                    return False
        return True

    def start_commands(self, generated_length: int | None = None) -> str:
        """For hidden states, or else to generate up to that length, prompt included."""
        launch = launch_for(self.checkpoint, generated_length or self.length, generated_length is not None)
        commands = (start_command(type(s), launch, s.endpoint) for s in self.servers)
        return "".join(dict.fromkeys(commands))

    def _choose_probe(self, server: Server) -> Probe:
        """In the most informative form that the server offers."""
        tokens, reason = self._probe_tokens(), None
        in_form = functools.partial(Probe, tokens, hidden_size=self.checkpoint.hidden_size)
        if self.generates and not self.can_generate(tokens[:2]):
            raise ServerError("does not generate")
        if self.settings.top_k is None:
            try:
                self._probe_states(server, tokens)
                return in_form("hidden states")
            except Rejected as error:
                if error.status in (401, 403) or isinstance(error, TooLong):
                    raise
                if "--pooler-config.task" in str(error):
                    raise BadReply("returns pooled embeddings, and not a state for each token") from None
                reason = error
            except BadReply:
                if not self.generates:
                    raise
        try:
            checked_top_tokens(server, tokens, 1)
        except Rejected as error:
            if self.generates:
                return in_form("next tokens")
            no_states = f"gives no hidden states (it {reason}), and " if reason else ""
            way_out = "" if reason else ". Remove teacher_server.top_k"
            raise ServerError(f"{no_states}{error}{way_out}") from None
        return in_form("top tokens")

    def _check_top_k(self, server: Server, tokens: list[int], k: int) -> None:
        try:
            checked_top_tokens(server, tokens, k)
        except Rejected as error:
            raise ServerError(f"does not give its top {k} tokens: it {error}") from None

    def _probe_states(self, server: Server, tokens: list[int]) -> Tensor:
        values = server.hidden_states(tokens)
        if server.hidden_states_obstacle:
            raise BadReply(server.hidden_states_obstacle)
        return verification.probe_states(values, len(tokens), self.checkpoint.hidden_size)

    def _probe_tokens(self) -> list[int]:
        vocabulary, vocab_size = self._vocabulary, self.checkpoint.profile.vocab_size
        if vocabulary is not None and vocabulary.encode is not None:
            tokens = [token for token in vocabulary.encode(verification.PROBE_TEXT) if token < vocab_size]
            # A model such as Gemma predicts badly without its BOS token.
            bos = ("<bos>", "<s>", "<|begin_of_text|>")
            tokens = [n for n in sorted(vocabulary.special) if vocabulary.tokens[n] in bos][:1] + tokens
        else:
            tokens = (
                np.random.RandomState(0).randint(vocab_size // 8, vocab_size // 2, _PROBE_TOKENS).tolist()
            )
        contexts = [server.context - 2 for server in self.servers if server.context]
        return tokens[: max(4, min([_PROBE_TOKENS, self.length - 1, *contexts]))]

    def _check_vocabulary(self, server: Server) -> list[str]:
        is_compared = verification.check_vocabulary(
            server, self._vocabulary, self.checkpoint.profile.vocab_size
        )
        return ["vocabulary"] if is_compared else []

    def check_text_splits_alike(self) -> None:
        """A GGUF file only names its pre-tokenizer. llama.cpp knows them all, and transformers a few."""
        folder = self.checkpoint.profile.folder
        if not (folder / FROM_GGUF).is_file() or self._vocabulary is None or self._vocabulary.encode is None:
            return
        text = verification.PROBE_TEXT + " It's  12345 o'clock.\n\n  OK!"
        with suppress(ServerError):
            if self.servers[0].tokenize(text) not in (None, self._vocabulary.encode(text)):
                raise UserError(
                    f"transformers splits text differently from llama.cpp for {self.label}, so the teacher would read "
                    "tokens that it never gets at inference. Name the original checkpoint as the teacher, to use "
                    "its tokenizer; the server can still run this file."
                )

    def _check_states(self, server: Server, tokens: list[int]) -> list[str]:
        """Returns what could be compared."""
        states = self._probe_states(server, tokens)
        log_probs = verification.log_probs_of(self.checkpoint.head, states)
        is_trained, compared = verification.predicts_text(log_probs, tokens), []
        if verification.check_head(server, tokens, log_probs):
            compared.append("head")
        if self._final_norm is not None:
            verification.check_final_norm(states, self._final_norm, is_trained)
            compared.append("final norm")
        if not is_trained and "head" not in compared:
            if not compared:
                raise WrongModel(
                    "returns states that do not belong to the teacher's head: they predict no text"
                )
            logger.warning(f"with the teacher's head, the states from {server.url} predict plain text badly.")
        return compared

    @functools.cached_property
    def _final_norm(self) -> FinalNorm | None:
        return self.checkpoint.final_norm()

    def _check_name(self, server: Server, compared: list[str]) -> None:
        """Two models that differ only in their layers, as after LoRA, pass every other check."""
        name, confirm = server.model_name, shlex.quote(f"teacher_server.model={server.model_id}")
        if self.settings.model is None:
            folder = self.checkpoint.profile.folder
            is_copy = verification.has_same_weights(name, folder) if server.endpoint.is_local else None
            # Every run's export is called `final`, whereas a quantized copy has that in its name.
            if is_copy is False and PurePosixPath(name).name == PurePosixPath(self.label).name:
                raise WrongModel(f"has other weights, from {name}. If they are a copy, set {confirm}")
            if not (is_copy or verification.is_same_name(name, self.label)):
                raise ServerError(
                    f"calls its model {name}, not {self.label}, and another fine-tune may share all that can be "
                    f"checked. If it is the teacher, set {confirm}"
                )
            compared = [*compared, "files" if is_copy else "name"]
        matches = f" It matches the teacher in: {', '.join(compared)}." if compared else ""
        logger.info(f"{server.url} is {server.kind}, with {name}.{matches}")

    def _asking(self, server: Server, request: Callable[..., T], *arguments: object) -> T:
        return self._retrying(server.endpoint, lambda: request(server, *arguments), [type(server)])

    def _retrying(self, endpoint: Endpoint, request: Callable[[], T], kinds: Sequence[type[Server]]) -> T:
        """While they load, vLLM and SGLang refuse connections, and llama.cpp answers 503."""
        minutes = self.settings.retry_minutes
        backoff = tenacity.wait_exponential(pool.FIRST_DELAY, max=5)

        def delay(state: Any) -> float:
            seconds_left = 60 * minutes - state.seconds_since_start
            return min(seconds_left, max(backoff(state), state.outcome.exception().retry_after))

        def announce(state: Any) -> None:
            if state.attempt_number == 1 and rank_name() == "0":
                # Not logged, since the preflight checks hold back their log until they end.
                print_error(
                    f"Waiting up to {minutes:g} minutes for {endpoint.url}, which may be loading: "
                    f"it {state.outcome.exception()}. "
                    f"If it has not been started, start it like this:{self._commands(endpoint, kinds)}"
                )

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(Unreachable),
                stop=tenacity.stop_after_delay(60 * minutes),
                wait=delay,
                before_sleep=announce,
                reraise=True,
            )(request)
        except Unreachable as error:
            raise Unreachable(f"{error}, after teacher_server.retry_minutes={minutes:g}") from None

    def _commands(self, endpoint: Endpoint, kinds: Sequence[type[Server]]) -> str:
        launch = launch_for(self.checkpoint, self.length, self.generates, self._top_k)
        return "".join(start_command(kind, launch, endpoint) for kind in kinds)

    @contextmanager
    def _refusing(self, endpoint: Endpoint, server_types: Sequence[type[Server]]) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            verdict = f"runs another model than {self.label}. It " if isinstance(error, WrongModel) else ""
            raise UserError(
                f"The server {endpoint.url} {verdict}{error}.\nCheck teacher_url, or start the server like this:"
                + self._commands(endpoint, server_types)
            ) from None


def launch_for(
    checkpoint: TeacherCheckpoint, length: int, generates: bool, top_k: int | None = None
) -> Launch:
    """For up to `length` tokens."""
    profile, context = checkpoint.profile, length + SPARE_CONTEXT
    # vLLM and SGLang do not start with a longer context than the model's.
    context = min(context, profile.max_positions or context)
    return Launch(profile.label, context, checkpoint.commit, checkpoint.is_fp32, generates, top_k)


def start_command(kind: type[Server], launch: Launch, endpoint: Endpoint | None = None) -> str:
    """An indented line of its own."""
    # With no host, vLLM listens on every interface, and its API key does not guard all of its routes.
    line = f"\n  {kind.command(launch)} --host 127.0.0.1"
    if endpoint is None:
        return line
    line += f" --port {endpoint.port}" if endpoint.port else ""
    return (
        line
        if endpoint.is_local
        else f"{line}  # For other machines, give --host its address on a private network."
    )

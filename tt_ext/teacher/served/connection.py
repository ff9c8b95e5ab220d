"""Before step 1: finds out what each server is and offers, and proves that it runs the teacher."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np

from tt_ext.config.schema import TeacherServerConfig
from tt_ext.errors import UserError
from tt_ext.teacher.served import pool, probes, proof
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
from tt_ext.teacher.served.probes import Signature
from tt_ext.teacher.served.protocols import SERVER_TYPES, LlamaCpp, Sampling, Server, detect
from tt_ext.teacher.served.replies import checked_states, checked_top_tokens
from tt_ext.teacher.tokenizer_files import FROM_GGUF, read_vocabulary
from tt_ext.utils.hub import is_gguf, is_hub_model
from tt_ext.utils.logging import logger

T = TypeVar("T")

_DEFAULT_TOP_K = 20  # the most that vLLM gives by default
_PROBE_TOKENS = 64
_NO_ANSWER_SECONDS = 10  # At the start, a URL at which nothing listens is most likely mistyped.
_SPARE_CONTEXT = 8  # SGLang keeps a few positions of its context for itself.


class Connection:
    """Every failure here is a `UserError` that names the URL, and ends with the command to start the server."""

    def __init__(
        self, urls: Sequence[str], settings: TeacherServerConfig, checkpoint: TeacherCheckpoint, length: int
    ) -> None:
        """`length` is that of the longest document, as far as it is known yet."""
        self.settings, self.checkpoint, self.length = settings, checkpoint, length
        self.label = checkpoint.profile.label
        self.servers: list[Server] = []
        server_types = [LlamaCpp] if is_gguf(self.label) else list(SERVER_TYPES.values())
        for url in dict.fromkeys(urls):
            endpoint = Endpoint(url, settings.timeout_seconds)
            with self._refusing(endpoint, server_types):
                request = functools.partial(detect, endpoint, settings.model)
                self.servers.append(self._retrying(request, has_answered=False))

    def prove(self, top_k: int | None, needs_outputs: bool) -> Signature:
        """`top_k` is the k to fall back to. Without `needs_outputs`, a server that can only sample will do."""
        self._vocabulary = read_vocabulary(self.checkpoint.profile.folder)
        first, signature = self.servers[0], None
        for server in self.servers:
            with self._refusing(server.endpoint, [type(server)]):
                compared = self._retrying(functools.partial(self._check_vocabulary, server))
                if signature is None:
                    signature = self._retrying(lambda: self._observe(first, top_k, needs_outputs))
                if signature.states is not None:
                    compared += self._retrying(functools.partial(self._check_states, server, signature))
                if server is not first and (
                    difference := self._retrying(functools.partial(signature.difference, server))
                ):
                    raise UserError(
                        f"The servers {first.url} and {server.url} do not run the same model: compared with the "
                        f"first, {difference}. Start both alike, or remove one from teacher_url."
                    )
                self._check_name(server, compared)
        assert signature is not None
        return signature

    def check_context(self, length: int, signature: Signature) -> None:
        """Sends a prompt of that length, since llama.cpp does not tell the batch size that limits it."""
        self.length, tokens = length, np.resize(signature.tokens, length).tolist()

        def request(server: Server) -> None:
            if signature.states is not None:
                checked_states(server, tokens[:-1], self.checkpoint.hidden_size)
            else:
                checked_top_tokens(server, tokens, 1)

        for server in self.servers:
            with self._refusing(server.endpoint, [type(server)]):
                try:
                    self._retrying(functools.partial(request, server))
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
                    self._retrying(functools.partial(server.complete, tokens, Sampling(1, 0.0, 1.0, seed=0)))
                except Rejected:
                    return False
        return True

    def start_commands(self) -> str:
        commands = (start_command(type(s), self.label, self.length, s.endpoint.port) for s in self.servers)
        return "".join(dict.fromkeys(commands))

    def _observe(self, server: Server, top_k: int | None, needs_outputs: bool) -> Signature:
        tokens, reason = self._probe_tokens(), None
        if self.settings.top_k is None:
            try:
                values = server.hidden_states(tokens)
                if server.hidden_states_obstacle:
                    raise BadReply(server.hidden_states_obstacle)
                states = proof.probe_states(values, len(tokens), self.checkpoint.hidden_size)
                return Signature(tokens, states=states.numpy())
            except Rejected as error:
                if error.status in (401, 403) or isinstance(error, TooLong):
                    raise
                if "--pooler-config.task" in str(error):
                    raise BadReply("returns pooled embeddings, and not a state for each token") from None
                reason = error
            except BadReply:
                if needs_outputs:
                    raise
        if not needs_outputs:
            return Signature(tokens, next_tokens=probes.next_tokens(server, tokens))
        k = min(top_k or self.settings.top_k or _DEFAULT_TOP_K, self.checkpoint.profile.vocab_size)
        try:
            return Signature(tokens, top_tokens=checked_top_tokens(server, tokens, k))
        except Rejected as error:
            no_states = f"gives no hidden states (it {reason}), and " if reason else ""
            way_out = "" if reason else ". Lower or remove teacher_server.top_k"
            raise ServerError(f"{no_states}{error}{way_out}") from None

    def _probe_tokens(self) -> list[int]:
        vocabulary, vocab_size = self._vocabulary, self.checkpoint.profile.vocab_size
        if vocabulary is not None and vocabulary.encode is not None:
            tokens = [token for token in vocabulary.encode(probes.PROBE_TEXT) if token < vocab_size]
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
        is_compared = proof.check_vocabulary(server, self._vocabulary, self.checkpoint.profile.vocab_size)
        return ["vocabulary"] if is_compared else []

    def warn_if_text_splits_differently(self) -> None:
        """A GGUF file only names its pre-tokenizer. llama.cpp knows them all, and transformers a few."""
        folder = self.checkpoint.profile.folder
        if not (folder / FROM_GGUF).is_file() or self._vocabulary is None or self._vocabulary.encode is None:
            return
        text = probes.PROBE_TEXT + " It's  12345 o'clock.\n\n  OK!"
        with suppress(ServerError):
            if self.servers[0].tokenize(text) not in (None, self._vocabulary.encode(text)):
                logger.warning(
                    f"transformers splits some text differently from llama.cpp for {self.label}, which may cost the "
                    "teacher a little quality. Name the original checkpoint as the teacher, to use its tokenizer."
                )

    def _check_states(self, server: Server, signature: Signature) -> list[str]:
        """Returns what could be compared."""
        tokens = signature.tokens
        if server is self.servers[0]:
            values = signature.states
        elif server.hidden_states_obstacle:
            raise BadReply(server.hidden_states_obstacle)
        else:
            values = server.hidden_states(tokens)
        assert values is not None
        states = proof.probe_states(values, len(tokens), self.checkpoint.hidden_size)
        log_probs = proof.log_probs_of(self.checkpoint.head, states)
        is_trained, compared = proof.predicts_text(log_probs, tokens), []
        if proof.check_head(server, tokens, log_probs):
            compared.append("head")
        if self._final_norm is not None:
            proof.check_final_norm(states, self._final_norm, is_trained)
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
        """The name is all that tells apart two models that differ only in their layers, as after LoRA."""
        name, confirm = server.model_name, f"teacher_server.model={server.model_id}"
        is_named = self.settings.model is not None or proof.is_same_name(name, self.label)
        if not is_named and proof.is_another_hub_model(name, self.label, is_hub_model(self.label)):
            raise WrongModel(f"calls its model {name}. If that is a copy of the teacher, set {confirm}")
        matches = f"Its {', '.join(compared)} and name" if compared else "Its name"
        if is_named:
            logger.info(f"{server.url} is {server.kind}, with {name}. {matches} match the teacher's.")
            return
        evidence = f"Only its {' and '.join(compared)}" if compared else "Nothing else"
        logger.warning(
            f"{server.url} is {server.kind}, and calls its model {name}, not {self.label}. {evidence} could be "
            f"matched to the teacher's, and another fine-tune may share that. If it is the teacher, set {confirm}."
        )

    def _retrying(self, request: Callable[[], T], has_answered: bool = True) -> T:
        """A server that is loading or busy gets the whole time for retries."""
        started, delay = time.monotonic(), pool.FIRST_DELAY
        while True:
            try:
                return request()
            except Unreachable as error:
                limit = 60 * self.settings.retry_minutes
                if error.status is None and not has_answered:
                    limit = min(limit, _NO_ANSWER_SECONDS)
                if (left := started + limit - time.monotonic()) <= 0:
                    raise
                time.sleep(min(left, max(delay, error.retry_after)))
                delay = min(2 * delay, 5)

    @contextmanager
    def _refusing(self, endpoint: Endpoint, server_types: Sequence[type[Server]]) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            verdict = f"runs another model than {self.label}. It " if isinstance(error, WrongModel) else ""
            raise UserError(
                f"The server {endpoint.url} {verdict}{error}.\nCheck teacher_url, or start the server like this:"
                + "".join(
                    start_command(kind, self.label, self.length, endpoint.port) for kind in server_types
                )
            ) from None


def start_command(kind: type[Server], teacher: str, length: int, port: int | None) -> str:
    """An indented line of its own, for documents of up to `length` tokens."""
    return f"\n  {kind.command(teacher, length + _SPARE_CONTEXT)}" + (f" --port {port}" if port else "")

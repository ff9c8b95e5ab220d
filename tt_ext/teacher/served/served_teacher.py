"""A teacher whose layers run on a server. We apply its head to the hidden states, or else use its top k tokens."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tt_ext.config.blocks import TeacherConfig
from tt_ext.config.schema import DEFAULT_COMPONENTS
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.errors import UserError
from tt_ext.generation.interface import Generator
from tt_ext.losses.objective import TeacherOutput, TopK
from tt_ext.models.identity import ModelIdentity, identify
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.hub import is_gguf
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.cache.cached_teacher import with_head
from tt_ext.teacher.cache.storage import checksum
from tt_ext.teacher.prefetch import Prefetcher, PrefetchingTeacher
from tt_ext.teacher.served.checkpoint import HFCheckpoint, TeacherCheckpoint
from tt_ext.teacher.served.connection import Connection, launch_for, start_command
from tt_ext.teacher.served.endpoint import BadReply
from tt_ext.teacher.served.generator import ServedGenerator
from tt_ext.teacher.served.pool import ServerPool
from tt_ext.teacher.served.protocols import (
    LlamaCpp,
    Server,
    checked_states,
    checked_top_tokens,
    top_k_tensors,
)

_DEFAULT_LENGTH = 4096  # for a start command, if the config sets no max_seq_len
_MASS_DOCUMENTS = 4  # on which the top k's share of the probability is measured
_LOW_MASS = 0.9
# A thread holds its reply for up to two probes, and meanwhile others keep the server busy.
_THREADS_PER_REQUEST = 3


class ServedTeacher(PrefetchingTeacher):
    """Building it reads no weight and contacts no server. `connect` does both."""

    top_k: int | None = None  # None if the outputs are hidden states

    def __init__(self, config: TeacherConfig, dtype: torch.dtype) -> None:
        self.config, self.settings, self.dtype = config, config.server, dtype
        self.checkpoint = _open_checkpoint(config)
        self.profile, self.lookahead = self.checkpoint.profile, self.settings.lookahead
        self.hidden_size = self.checkpoint.hidden_size
        self._pool: ServerPool | None = None

    def connect(
        self,
        world: World,
        num_real_tokens: int | None = None,
        needs_outputs: bool = True,
        caching: bool = False,
    ) -> None:
        config, self.world = self.config, world
        self._longest_prompt = config.max_seq_len or _DEFAULT_LENGTH
        generates = not needs_outputs
        length = self._longest_prompt + (config.max_answer_tokens if generates else 0)
        if not config.url:
            command = start_command(LlamaCpp, launch_for(self.checkpoint, length, generates))
            raise UserError(
                f"{self.profile.label} is a GGUF file, which only a server can run. "
                f"Add teacher_url=http://127.0.0.1:8080, and start one like this:{command} --port 8080"
            )
        urls = [config.url] if isinstance(config.url, str) else config.url
        top_k = config.cache_top_k if caching else None
        with world.watchdog.paused():
            connection = Connection(urls, config, self.checkpoint, length, generates)
            self._verification = verification = world.on_main(lambda: connection.verify(top_k))
        self._connection, self.servers = connection, connection.servers
        self._pool = ServerPool(
            self.servers, verification.check, 60 * self.settings.retry_minutes, world.rank
        )
        self._in_flight = {server: threading.Semaphore(self.settings.concurrency) for server in self.servers}
        if config.alignment or generates:  # Otherwise the student's tokenizer makes the tokens.
            with world.watchdog.paused():
                world.on_main(connection.check_text_splits_alike)
        if config.model.component.get("quantize"):
            logger.info("teacher_model.quantize is not used: the server decides how the teacher is stored.")
        if verification.top_k is not None:
            self.top_k = self.num_top_tokens = verification.top_k
            self.top_k_vocab_size = num_real_tokens or self.profile.vocab_size
            self._check_top_k_serves(caching)
        elif needs_outputs:
            logger.info(
                "The server gives hidden states, and so the whole distribution. "
                f"Its start command:{connection.start_commands()}"
            )

    @property
    def pool(self) -> ServerPool:
        assert self._pool is not None, "Call `connect` first."
        return self._pool

    def server_fingerprints(self) -> list[dict[str, Any]]:
        return [fingerprint.to_json() for fingerprint in self._verification.fingerprints.values()]

    def generating_commands(self, longest_prompt: int = 0) -> str:
        """Indented lines that start the servers so that they generate."""
        length = max(longest_prompt, self._longest_prompt) + self.config.max_answer_tokens
        return self._connection.start_commands(length)

    def why_only_top_k(self) -> str | None:
        if not self.top_k:
            return None
        return f"the server gives only the top k tokens. Add {self.config.key('url')}=null to run the teacher here"

    def why_no_answers(self) -> str | None:
        """vLLM's pooling server does not generate."""
        if self._connection.can_generate(self._verification.probe.tokens[:2]):
            return None
        return f"its server does not generate. For them, start it like this:{self.generating_commands()}"

    def generator(self, world: World, mode: ExecutionMode, batch_size: int) -> Generator:
        return ServedGenerator(
            self.pool, self.servers, self.profile, self.generating_commands, world, batch_size
        )

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        """Of the files on this disk. They may be only the one with the head."""
        head = None if self.top_k else checksum([self.checkpoint.head.weight[:1024].float()])
        identity = identify(self.config.model, world, known=known)
        return identity if head is None else replace(identity, head=f"head {head % 2**64:x}")

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        if self._pool is None:
            return  # `tt-ext check` goes on to the data after the server has failed its own check.
        longest = max((self._longest(corpus, tokenizer) for corpus in corpora if len(corpus)), default=2)
        with self.world.watchdog.paused():
            self.world.on_main(lambda: self._connection.check_context(longest, self._verification.probe))
            if self.top_k and corpora:
                self.world.on_main(lambda: self._report_mass(corpora[0].answered()))

    def load(self, options: LoadOptions) -> None:
        world = options.world
        if self._pool is None:
            self.connect(world)
        self._head: list[Tensor] = []
        self._scale_and_cap: tuple[float, float | None] = (1.0, None)
        if not self.top_k:
            head = self.checkpoint.head
            self._head = [tensor.to(world.device, self.dtype) for tensor in head.tensors]
            self._scale_and_cap = head.scale, head.soft_cap
        threads = _THREADS_PER_REQUEST * self.settings.concurrency * len(self.servers)
        self.prefetcher = Prefetcher(self.fetch, threads, world)

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        columns = self.prefetcher.columns(batch.documents)
        if self.top_k_vocab_size and columns:
            log_probs, ids = columns
            return TopK(ids, log_probs, self.top_k_vocab_size, temperature=1.0)
        hidden = columns[0] if columns else torch.empty(0, device=batch.tokens.device)
        return with_head(hidden, self._head, mode, *self._scale_and_cap)

    def fetch(self, doc: Document) -> list[Tensor]:
        """The document's output at its supervised tokens, in the fields that a teacher cache has."""
        targets = np.flatnonzero(doc.supervised)
        tokens = doc.tokens[: targets[-1] + 1].tolist()

        def request(server: Server) -> list[Tensor]:
            if self.top_k and self.top_k_vocab_size:
                with self._in_flight[server]:
                    positions = checked_top_tokens(server, tokens, self.top_k)
                return top_k_tensors([positions[target - 1] for target in targets], self.top_k_vocab_size)
            with self._in_flight[server]:
                states = checked_states(server, tokens[:-1], self.checkpoint.hidden_size)
            states = states[torch.from_numpy(targets - 1)].to(self.dtype)
            if not states.isfinite().all():
                raise BadReply(f"returned hidden states that overflow {self.dtype}")
            return [states]

        return self.pool.call(request, doc.origin or "a sample")

    def _longest(self, corpus: Corpus, tokenizer: Tokenizer) -> int:
        """The most tokens that a document can have for the teacher, with any sample of the student's."""
        longest = int(corpus.lengths.max())
        if not self.config.max_sampled_tokens:
            return longest
        # max_seq_len limits the student's tokens. The teacher's may be more, as with teacher_prompt.
        room = (tokenizer.max_seq_len or np.inf) - corpus.column("length")
        sampled = (corpus.lengths + np.minimum(room, self.config.max_sampled_tokens)).max()
        return max(longest, int(min(sampled, self.profile.max_positions or np.inf)))

    def _check_top_k_serves(self, caching: bool) -> None:
        config, temperature = self.config, self.config.temperature
        subject = f"The server gives the teacher's top {self.top_k} tokens, and not its hidden states"
        remove = "" if self.settings.top_k is None else "remove teacher_server.top_k, and "
        exact = f"{remove}start it like this:{self._connection.start_commands()}"
        if temperature != 1:
            raise UserError(f"{subject}, which is right only at kd_loss.temperature=1. Set that, or {exact}")
        if config.alignment:
            raise UserError(f"{subject}, which teacher_alignment needs. To get them, {exact}")
        if caching and not config.cache_top_k:
            raise UserError(f"{subject}, which an exact cache needs. Set teacher_cache_top_k=20, or {exact}")
        logger.info(f"{subject}, so the other tokens count as one. For the whole distribution, {exact}")

    def _report_mass(self, corpus: Corpus) -> None:
        numbers = np.unique(np.linspace(0, len(corpus) - 1, min(_MASS_DOCUMENTS, len(corpus)), dtype=int))
        documents = [doc for number in numbers if (doc := corpus[number]).supervised.any()]
        if documents:
            mass = 1 - torch.cat([self.fetch(doc)[0][:, -1] for doc in documents]).exp()
            (logger.warning if mass.mean() < _LOW_MASS else logger.info)(
                f"The teacher's top {self.top_k} tokens hold {mass.mean():.1%} of its probability on average, "
                f"and {mass.min():.1%} at least, over {len(mass):,} supervised tokens of the data."
            )


def _open_checkpoint(config: TeacherConfig) -> TeacherCheckpoint:
    block = config.model.component
    if block["_component_"] == DEFAULT_COMPONENTS["teacher_model"]["_component_"]:
        source = block["source"]
    elif not (source := (config.model.checkpointer or {}).get("checkpoint_dir")):
        raise UserError("teacher_url needs to know the teacher's files. Add teacher=PATH_OR_HUB_ID")
    if not is_gguf(source):
        return HFCheckpoint(str(source), block.get("revision"))
    from tt_ext.teacher.served.gguf_file import GgufCheckpoint  # Few runs need the gguf package.

    return GgufCheckpoint(source)

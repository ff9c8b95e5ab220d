"""The `Generator` for a teacher on a server."""

import itertools
import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tt_ext.errors import UserError
from tt_ext.generation.interface import Completion, Request, SamplingParams
from tt_ext.runtime.world import World
from tt_ext.teacher.interface import ModelProfile
from tt_ext.teacher.served.connection import SPARE_CONTEXT
from tt_ext.teacher.served.endpoint import BadReply
from tt_ext.teacher.served.pool import ServerPool
from tt_ext.teacher.served.protocols import Sampling, Server


class ServedGenerator:
    """Up to `batch_size` requests run at once. The server draws the random numbers, from each request's seed."""

    def __init__(
        self,
        pool: ServerPool,
        servers: Sequence[Server],
        profile: ModelProfile,
        start_commands: Callable[[int], str],
        world: World,
        batch_size: int,
    ) -> None:
        """`start_commands` gives those of servers with room for a prompt of some length."""
        self.pool, self.profile, self.start_commands, self.world = pool, profile, start_commands, world
        # A request that waits for a slot is using up its time limit, behind answers that can take minutes.
        self.batch_size = min(batch_size, sum(server.slots or batch_size for server in servers))
        # One position is left spare: the servers differ in whether the last token needs one.
        self.max_length = min((server.context - 1 for server in servers if server.context), default=None)

    def generate(
        self, requests: Iterable[Request], params: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        allowed = frozenset(params.allowed_ids or range(self.profile.vocab_size))
        results: queue.SimpleQueue[tuple[int, Completion | Exception]] = queue.SimpleQueue()

        def work(index: int, request: Request) -> None:
            try:
                results.put((index, self._complete(request, params, allowed)))
            except Exception as error:  # It is raised in the caller's thread.
                results.put((index, error))

        waiting, running = enumerate(requests), 0
        while True:
            for job in itertools.islice(waiting, self.batch_size - running):
                # A daemon, so that a silent server cannot block the exit.
                threading.Thread(target=work, args=job, name="teacher completion", daemon=True).start()
                running += 1
            if not running:
                return
            with self.world.watchdog.paused():  # Each request has its own time limit.
                index, result = results.get()
            if isinstance(result, Exception):
                raise result
            running -= 1
            yield index, result

    def _complete(self, request: Request, params: SamplingParams, allowed: frozenset[int]) -> Completion:
        """A server has end tokens of its own and no list of allowed ids, so this may take several requests."""
        prompt, limit = request.tokens.tolist(), request.max_new_tokens
        if self.max_length is not None:
            if len(prompt) >= self.max_length:
                raise self._short_context(len(prompt))
            limit = min(limit, self.max_length - len(prompt))
        seeds = np.random.RandomState(request.seed)
        answer: list[int] = []
        banned: set[int] = set()

        def request_more(server: Server) -> list[int]:
            tokens = server.complete(prompt + answer, sampling)
            if not 0 < len(tokens) <= sampling.max_new_tokens:
                raise BadReply(f"returned {len(tokens):,} tokens, and not 1 to {sampling.max_new_tokens:,}")
            if not banned.isdisjoint(tokens) or not 0 <= min(tokens) <= max(tokens) < vocab_size:
                raise BadReply("returned a token that it was not to use")
            return tokens

        vocab_size = self.profile.vocab_size
        while len(answer) < limit:
            seed = int(seeds.randint(2**31 - 1))
            sampling = Sampling(
                limit - len(answer), params.temperature, params.top_p, seed, params.stop_ids, tuple(banned)
            )
            for token in self.pool.call(request_more, "a completion"):
                if token not in allowed:
                    banned.add(token)
                    break
                answer.append(token)
                if token in params.stop_ids:
                    return Completion(answer, stopped=True)
        longest = self.profile.max_positions or math.inf
        # To count it as unfinished would leave out the teacher's longer answers, or score them as wrong.
        if limit < request.max_new_tokens and len(prompt) + limit < longest - SPARE_CONTEXT:
            raise self._short_context(len(prompt))
        return Completion(answer, stopped=False)

    def _short_context(self, prompt_length: int) -> UserError:
        assert self.max_length is not None
        return UserError(
            f"The server's context is too short: it holds {self.max_length + 1:,} tokens, and a prompt of "
            f"{prompt_length:,} needs more for its answer. Lower generate.max_new_tokens, or start it like this:"
            f"{self.start_commands(prompt_length)}"
        )

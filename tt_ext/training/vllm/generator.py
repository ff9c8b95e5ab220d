"""The `StudentGenerator` that samples in vLLM. No sample is handed out before its weights have been checked.

All ranks take each decision together, so a failure on one is a failure on all, and they can still save.
"""

import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from tt_ext.config.schema import OnPolicyConfig
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.generation.interface import Completion, Request, SamplingParams, StudentGenerator, complete_all
from tt_ext.models.export import Fp16Overflow
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World
from tt_ext.teacher.served.endpoint import BadReply, Rejected, ServerError, Unreachable, WrongModel
from tt_ext.teacher.served.pool import FIRST_DELAY
from tt_ext.training.prefetch import UnavailableToAllRanks
from tt_ext.training.run import Models, Run
from tt_ext.training.vllm import weights
from tt_ext.training.vllm.agreement import PROBE_PARAMS, Agreement
from tt_ext.training.vllm.client import ADAPTER, MERGED, Interrupted, NotFinite, Sample
from tt_ext.training.vllm.launch import find_program, launch_for
from tt_ext.training.vllm.process import VllmProcess
from tt_ext.training.vllm.server import AdapterRefused, Server

T = TypeVar("T")

_LONGEST_DELAY = 2.0  # seconds
_BAD_REPLIES, _UNEXPLAINED_FAILURES = 5, 3


class Disagrees(ServerError):
    """Its log-probabilities are not the trainer's."""


class _Sent(NamedTuple):
    version: str
    checksums: list[int]


class _Ahead(NamedTuple):
    samples: Future[list[Sample]]
    cancelled: threading.Event


def check_vllm(settings: OnPolicyConfig, models: Models, tokenizer: Tokenizer, waits: bool = True) -> None:
    """All that can be known before a weight loads. Unless it `waits`, a server that is not up yet is a warning."""
    if not settings.uses_vllm:
        return
    launch = launch_for(settings, models, tokenizer)
    reason = weights.why_merged(models.student)
    sent = f"the merged weights, since {reason}" if reason else "the adapter"
    if settings.starts_vllm:
        logger.info(f"Each rank starts {find_program(settings.vllm_path)}, and sends it {sent}.")
        return
    server = Server(settings, launch, models.student)
    if waits:
        _Retries(server, models.world).call(partial(_together, models.world, server.connect))
        return
    try:
        server.connect()
        logger.info(
            f"{server.endpoint.url} is vLLM, and fits the student. The command for it is:{server.command}"
        )
    except Unreachable as error:
        logger.warning(
            f"{server.endpoint.url} {error}. The run waits for it. Start it like this:{server.command}"
        )
    except ServerError as error:
        raise UserError(f"{server.label} {error}.\n{server.advice}") from None
    logger.info(f"The run sends it {sent}, through files in output_dir, which the server must see.")


@contextmanager
def vllm_generator(run: Run, local: StudentGenerator, folder: Path) -> Iterator["VllmGenerator"]:
    """`local` samples from weights that have diverged. `folder` is `output_dir`. Every rank must call it."""
    settings, process = run.config.on_policy, None
    launch = launch_for(settings, run, run.tokenizer)
    if settings.starts_vllm:
        launch = replace(
            launch, model=str(run.student.weights.folder.absolute()), revision=None
        )  # No download.
        log = folder / f"vllm_rank_{run.world.rank}.log"
        program = find_program(settings.vllm_path)
        process = VllmProcess(program, launch, settings.batch_size, run.student, run.world, log)
        logger.info(f"Starting vLLM, which can take minutes. Its log is {log}")
    server = Server(settings, launch, run.student, process)
    with closing(VllmGenerator(run, server, local, folder.absolute() / ".vllm_weights")) as generator:
        generator.connect()
        yield generator


class VllmGenerator:
    """Implements `RemoteGenerator`."""

    def __init__(self, run: Run, server: Server, local: StudentGenerator, folder: Path) -> None:
        self.student, self.world, self.mode = run.student, run.world, run.mode
        self.server, self.local, self.folder = server, local, folder
        self.overlaps = server.process is None and run.config.on_policy.overlap
        self.should_stop: Callable[[], bool] = lambda: False
        server.client.should_stop = lambda: self.should_stop()  # The trainer sets it later.
        self._is_sender = server.process is not None or run.world.is_main
        self._agreement = Agreement(run.student, run.world, run.data.train.corpus[0].tokens, run.mode)
        self._is_connected = False
        self._sent: _Sent | None = None
        self._probe: Sample | None = None  # the server's answer, until it has been compared
        self._ahead: _Ahead | None = None
        self._why_merged = weights.why_merged(run.student)
        self._unexplained = 0  # how often in a row vLLM has failed on weights that are healthy
        self._announced: str | None = ""
        self._totals: defaultdict[str, float] = defaultdict(float)

    def connect(self) -> None:
        _Retries(self.server, self.world).call(self._connect)
        self.server.free_memory()

    def sync_weights(self, mode: ExecutionMode) -> None:
        """They are sent when a sample needs them, where a failure can be tried again."""
        self.mode = mode

    def generate(
        self, requests: Iterable[Request], params: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        self.cancel()
        requests, disagreements = list(requests), 0

        def attempt() -> list[Completion]:
            nonlocal disagreements
            try:
                with self._resending_after_failure():
                    version = self._send()
                    with self._timed("sampling_seconds"):
                        samples = _together(
                            self.world, self._sampler(version, requests, params, self.should_stop)
                        )
                    self.server.free_memory()
                    return self._checked(samples)
            except Disagrees as error:
                if self._agreement.has_diverged(self.mode):
                    raise NotFinite("does not agree with weights that seem to have diverged") from None
                if (disagreements := disagreements + 1) > 1:
                    raise WrongModel(
                        f"runs another model than the student, even after it was sent all weights: it {error}. "
                        "None of these samples was trained on"
                    ) from None
                if self._announced is None:  # It had the adapter.
                    self._why_merged = "the server did not agree with the trainer on the adapter"
                raise

        try:
            return enumerate(_Retries(self.server, self.world, self.should_stop).call(attempt))
        except NotFinite as error:
            return enumerate(self._sample_locally(requests, params, error))

    def start(self, requests: Sequence[Request], params: SamplingParams) -> None:
        self.cancel()
        try:
            with self._resending_after_failure():
                version = self._send()
        except ServerError as error:
            self._warn_of_lost_samples(error)
            return
        except weights.NotWritten:
            return  # `generate` meets it again, when the update is safe.
        self._ahead = ahead = _Ahead(Future(), threading.Event())
        sample = self._sampler(
            version, requests, params, lambda: ahead.cancelled.is_set() or self.should_stop()
        )

        def work() -> None:
            try:
                ahead.samples.set_result(sample())
            except Exception as error:  # It is raised in `finish`.
                ahead.samples.set_exception(error)

        # A daemon, so that a silent server cannot block the exit.
        threading.Thread(target=work, name="student samples", daemon=True).start()

    def finish(self) -> list[Completion] | None:
        ahead, self._ahead = self._ahead, None
        if ahead is None:
            return None
        try:
            with self._resending_after_failure():
                with self._timed("sampling_seconds"):
                    samples = _together(self.world, ahead.samples.result)
                return self._checked(samples)
        except ServerError as error:
            self._warn_of_lost_samples(error)
            return None

    def cancel(self) -> None:
        if (ahead := self._ahead) is not None:
            self._ahead = None
            ahead.cancelled.set()
            wait([ahead.samples], timeout=_LONGEST_DELAY)

    def take_metrics(self) -> dict[str, float]:
        metrics, self._totals = dict(self._totals), defaultdict(float)
        gap_sum, tokens = metrics.pop("gap_sum", 0.0), metrics.pop("gap_tokens", 0)
        return metrics | ({"logprob_gap": gap_sum / tokens} if tokens else {})

    def close(self) -> None:
        self.cancel()
        self.server.close(has_sent=self._sent is not None and self._is_sender and not self.should_stop())
        if self.world.is_main:
            weights.remove_weights(self.folder)

    def _connect(self) -> None:
        if not self._is_connected:
            _together(self.world, self.server.connect)
            self._is_connected = True

    def _send(self) -> str:
        """Unless the server has these weights. Returns their version."""
        world, server, checksums = self.world, self.server, weights.checksums(self.student)
        if self._sent is not None and all(world.gather(self._sent.checksums == checksums)):
            return self._sent.version
        self._sent = None
        self._connect()
        with self._timed("sync_seconds"):
            obstacle = _together(world, partial(server.prepare_for_weights, self._is_sender))
            reason = self._why_merged or next(filter(None, world.gather(obstacle)), None)
            self._announce(reason)
            # Never used twice, so that neither vLLM's caches nor a resumed run can mistake one version for another.
            version = world.on_main(lambda: (MERGED if reason else ADAPTER) + secrets.token_hex(8))
            self._write(self.folder / version, as_adapter=reason is None)
            try:
                _together(
                    world, lambda: server.load(self.folder / version, version) if self._is_sender else None
                )
            except AdapterRefused as error:
                self._why_merged = str(error)
                return self._send()
        # Before any other request: in a batch, the last bits would depend on its other members.
        with self._timed("check_seconds"):
            requests = [self._agreement.probe] if self._is_sender else []
            answers = _together(world, self._sampler(version, requests, PROBE_PARAMS, self.should_stop))
        self._probe, self._sent = next(iter(answers), None), _Sent(version, checksums)
        return version

    def _write(self, folder: Path, as_adapter: bool) -> None:
        try:
            with self.world.watchdog.paused():
                dtype, unties_head = self.world.gather((self.server.dtype, self.server.unties_head))[0]
                weights.write_weights(self.student, folder, as_adapter, dtype, unties_head, self.world)
        except Fp16Overflow:
            raise NotFinite("cannot take weights that overflow fp16") from None

    def _sampler(
        self,
        version: str,
        requests: Sequence[Request],
        params: SamplingParams,
        should_stop: Callable[[], bool],
    ) -> Callable[[], list[Sample]]:
        all_ids = range(self.student.spec.vocab_size)
        forbidden = frozenset(
            () if params.allowed_ids is None else set(all_ids).difference(params.allowed_ids)
        )
        return partial(self.server.sample, version, requests, params, forbidden, should_stop)

    def _checked(self, samples: list[Sample]) -> list[Completion]:
        probe, self._probe = self._probe, None
        is_half = {self.server.dtype, self.server.launch.dtype} != {torch.float32}
        with self._timed("check_seconds"):
            found = self._agreement.compare(samples, probe, is_half, self.mode)
        if found.problem is not None:
            raise Disagrees(found.problem)
        self._unexplained = 0
        self._totals["gap_sum"] += found.gap_sum
        self._totals["gap_tokens"] += found.tokens
        return [Completion(sample.tokens, sample.stopped) for sample in samples]

    def _sample_locally(
        self, requests: Sequence[Request], params: SamplingParams, cause: NotFinite
    ) -> list[Completion]:
        """vLLM does not say where a sample's logits overflow, and the guard needs that to judge the step."""
        self.local.sync_weights(self.mode)
        completions = complete_all(self.local, requests, params)
        overflows = any(self.world.gather(any(one.non_finite for one in completions)))
        self._unexplained += not (overflows or self._agreement.has_diverged(self.mode))
        if self._unexplained >= _UNEXPLAINED_FAILURES:
            raise UnavailableToAllRanks(
                f"{self.server.label} {cause}, {self._unexplained} times in a row, though the student is healthy.\n"
                f"{self.server.advice}"
            )
        logger.warning(f"vLLM {cause}, so tt_ext's own sampler has drawn these samples.")
        return completions

    def _warn_of_lost_samples(self, error: ServerError) -> None:
        if not isinstance(error, Interrupted):
            logger.warning(f"{_uncapitalised(self.server.label)} {error}. The next step samples again.")

    def _announce(self, reason: str | None) -> None:
        if reason != self._announced:
            self._announced = reason
            if reason is None:
                logger.info("vLLM gets the adapter after each update.")
            elif self.server.launch.lora_rank is None:
                logger.info(f"vLLM gets the merged weights after each update, since {reason}.")
            else:
                logger.warning(
                    f"vLLM gets the merged weights, which take longer than the adapter, since {reason}."
                )

    @contextmanager
    def _resending_after_failure(self) -> Iterator[None]:
        try:
            yield
        except (ServerError, weights.NotWritten):
            self._sent, self._probe, self._is_connected = None, None, False
            self.server.free_memory()
            raise

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._totals[name] += time.perf_counter() - started


def _together(world: World, work: Callable[[], T]) -> T:
    """Runs `work` on every rank. If it raises a `ServerError` on any, all raise the same one."""
    result, failure = None, None
    try:
        with world.watchdog.paused():  # Each request has its own time limit.
            result = work()
    except ServerError as error:
        failure = error
    if failures := [each for each in world.gather(failure) if each is not None]:
        raise min(failures, key=_is_temporary)
    return result  # type: ignore[return-value]


class _Retries:
    """Tries a collective again until `on_policy.retry_minutes` have passed, and then fails on all ranks."""

    def __init__(self, server: Server, world: World, should_stop: Callable[[], bool] = lambda: False) -> None:
        self.server, self.world, self.should_stop = server, world, should_stop

    def call(self, attempt: Callable[[], T]) -> T:
        server, minutes = self.server, self.server.settings.retry_minutes
        first_failure, bad_replies, delay = None, 0, FIRST_DELAY
        while True:
            try:
                return attempt()
            except NotFinite:
                raise
            except weights.NotWritten as error:
                raise UnavailableToAllRanks(str(error)) from None
            except ServerError as error:
                is_first, first_failure = first_failure is None, first_failure or time.monotonic()
                bad_replies += isinstance(error, BadReply)
                is_over = time.monotonic() - first_failure >= 60 * minutes and not isinstance(
                    error, Disagrees
                )
                is_over, is_stopped = map(
                    any, zip(*self.world.gather((is_over, self.should_stop())), strict=True)
                )
                if not _is_temporary(error) or bad_replies >= _BAD_REPLIES or is_over or is_stopped:
                    waited = (
                        f", after on_policy.retry_minutes={minutes:g}"
                        if is_over and _is_temporary(error)
                        else ""
                    )
                    raise UnavailableToAllRanks(f"{server.label} {error}{waited}.\n{server.advice}") from None
                if is_first:
                    self._announce(error)
            time.sleep(delay)
            delay = min(_LONGEST_DELAY, 2 * delay)

    def _announce(self, error: ServerError) -> None:
        server = self.server
        if server.has_connected:
            logger.warning(
                f"{_uncapitalised(server.label)} {error}. It gets the weights again, and no update is lost."
            )
        elif server.process is None:
            logger.info(
                f"Waiting up to {server.settings.retry_minutes:g} minutes for {server.endpoint.url}, which may be "
                f"loading: it {error}. If it has not been started, start it like this:{server.command}"
            )


def _is_temporary(error: ServerError) -> bool:
    # A server that has restarted answers 404 for the adapter, and so may a proxy while it does.
    return isinstance(error, Unreachable | BadReply | Disagrees) or (
        isinstance(error, Rejected) and error.status == 404
    )


def _uncapitalised(text: str) -> str:
    return text[0].lower() + text[1:]

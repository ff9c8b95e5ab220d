"""Prepares the coming steps while the current one trains: their batches, and their teacher's outputs."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from tt_ext.data.batch import Batch
from tt_ext.data.loader import Cursor, DataLoader, Microbatches
from tt_ext.data.samples import Document, without_prompts
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.prefetch import prefetching
from tt_ext.training.run import Models, Run
from tt_ext.training.step import count_tokens, host_batches


class UnavailableToAllRanks(TeacherUnavailable):
    """Every rank raises this at the same point, so they can still save a checkpoint together."""


class StepData(NamedTuple):
    """This rank's part of a step."""

    microbatches: Microbatches
    next_cursor: Cursor
    batches: Future[list[Batch]] | None  # None for an on-policy step, whose answers are not known yet


class StepPrefetcher:
    """A step's data depends only on its cursor, so preparing it early changes no result.

    Nothing here moves the run's own cursor: a checkpoint never counts a step that was only prefetched.
    """

    def __init__(
        self, run: Run, loader: DataLoader, total_steps: int, is_on_policy: Callable[[int], bool]
    ) -> None:
        self.run, self.loader, self.total_steps, self.is_on_policy = run, loader, total_steps, is_on_policy
        self._coming: dict[tuple[int, Cursor], StepData] = {}
        self._thread = ThreadPoolExecutor(1, "batches")

    def take(self, number: int, cursor: Cursor) -> StepData:
        """The data of this step. It also starts on the steps after it."""
        data = self._coming.pop((number, cursor), None) or self._start(number, cursor)
        cursor = data.next_cursor
        last = min(self.total_steps, number + max(1, self.run.teachers.lookahead))
        for later in range(number + 1, last + 1):
            if (later, cursor) not in self._coming:
                try:
                    self._coming[later, cursor] = self._start(later, cursor)
                except Exception:  # That step starts again when its turn comes, and then raises the error.
                    break
            cursor = self._coming[later, cursor].next_cursor
        return data

    def on_policy_data(self, number: int, cursor: Cursor) -> Microbatches | None:
        """Of a coming step, if it has been prepared and is on-policy."""
        data = self._coming.get((number, cursor))
        return data.microbatches if data is not None and data.batches is None else None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        for number, _ in self._coming:
            self.run.teachers.release(number)
        self._coming.clear()

    def _start(self, number: int, cursor: Cursor) -> StepData:
        microbatches, next_cursor = self.loader.take(cursor)
        # A step that holds only prompts has nothing else to train on.
        if self.is_on_policy(number) or not self.loader.has_answers(cursor):
            return StepData(microbatches, next_cursor, None)
        microbatches = without_prompts(microbatches)
        # The teacher has threads of its own.
        self.run.teachers.prefetch(number, list(itertools.chain(*microbatches)))
        return StepData(microbatches, next_cursor, self._thread.submit(host_batches, self.run, microbatches))


def wait_for_teacher(
    run: Models, key: Hashable, microbatches: Microbatches, should_stop: Callable[[], bool] = lambda: False
) -> int:
    """Waits for the outputs that were prefetched under `key`, and returns the supervised tokens on all ranks.

    This is a collective on the CPU. If the teacher fails on any rank, all raise `TeacherUnavailable`.
    """
    failure = None
    try:
        run.teachers.wait(key, should_stop)
    except TeacherUnavailable as error:
        failure = error
    tokens, failures = run.world.sum_counts([count_tokens(microbatches), int(failure is not None)])
    if failures:
        messages = run.world.gather(failure and str(failure))
        raise UnavailableToAllRanks(next(message for message in messages if message is not None)) from failure
    return tokens


def with_teacher_outputs(
    run: Models, microbatches: Iterable[list[Document]], should_stop: Callable[[], bool] = lambda: False
) -> Iterator[list[Document]]:
    """Yields each micro-batch once every rank has its teacher outputs, and fetches the next ones meanwhile."""
    if not run.teachers.lookahead:
        yield from microbatches
        return
    with closing(prefetching(run.teachers, microbatches, lambda documents: documents)) as fetched:
        for key, documents in fetched:
            wait_for_teacher(run, key, [documents], should_stop)
            yield documents

"""Fetches a teacher's outputs in background threads, from a cache or a server, while earlier steps train."""

import atexit
import itertools
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from tt_ext.data.samples import Document
from tt_ext.runtime.world import World
from tt_ext.teacher.cache.storage import key_of
from tt_ext.teacher.interface import TeacherBackend, TeacherUnavailable

T = TypeVar("T")
Fetch = Callable[[Document], Sequence[Tensor]]
"""One document's output: tensors on the CPU, each with one entry for each supervised token."""

# The guard scores recent batches again, so outputs that no step holds are kept up to this size.
_RECENT_BYTES, _RECENT_DOCUMENTS = 2**28, 4096
_POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Request:
    key: int
    document: Document
    done: threading.Event = field(default_factory=threading.Event)
    tensors: Sequence[Tensor] = ()
    error: Exception | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class Prefetcher:
    """Call its methods from one thread. Equal documents are fetched once, however many steps hold them."""

    def __init__(self, fetch: Fetch, num_workers: int, world: World) -> None:
        self._fetch, self._num_workers, self._world = fetch, num_workers, world
        self._steps: dict[Hashable, dict[int, _Request]] = {}
        self._recent: OrderedDict[int, _Request] = OrderedDict()
        self._recent_bytes = 0
        self._lock = threading.Lock()  # for the queue and the workers
        self._queue: OrderedDict[_Request, None] = OrderedDict()
        self._workers: set[threading.Thread] = set()
        _prefetchers.add(self)

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        """A second call for a step replaces its documents."""
        earlier = self._steps.get(step, {})
        self._steps[step] = self._requests_for(documents)
        self._cancel(earlier)

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        self._finish(list(self._steps.get(step, {}).values()), should_stop)

    def release(self, step: Hashable) -> None:
        requests = self._steps.pop(step, {})
        self._cancel(requests)
        self._keep_recent(requests)

    def columns(self, documents: Sequence[Document]) -> list[Tensor]:
        """Each field of the documents' outputs, concatenated on the device. Empty if no token is supervised."""
        requests = self._requests_for(documents)
        self._finish(list(requests.values()))
        samples = [requests[key_of(doc)].tensors for doc in documents if doc.supervised.any()]
        self._keep_recent(requests)
        # Concatenated after the copy: a concatenation on the CPU would no longer be in pinned memory.
        return [
            torch.cat([tensor.to(self._world.device, non_blocking=True) for tensor in column])
            for column in zip(*samples, strict=True)
        ]

    def close(self, seconds: float = 2.0) -> None:
        """Drops the queue, and gives the running fetches some time to end."""
        with self._lock:
            self._queue.clear()
            workers = list(self._workers)
        deadline = time.monotonic() + seconds
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))

    def _requests_for(self, documents: Sequence[Document]) -> dict[int, _Request]:
        requests: dict[int, _Request] = {}
        for doc in documents:
            if doc.supervised.any() and (key := key_of(doc)) not in requests:
                known = (held[key] for held in (*self._steps.values(), self._recent) if key in held)
                requests[key] = next(known, None) or self._submit(_Request(key, doc))
        return requests

    def _is_held(self, key: int) -> bool:
        return any(key in requests for requests in self._steps.values())

    def _keep_recent(self, requests: dict[int, _Request]) -> None:
        for key, request in requests.items():
            if request.done.is_set() and request.error is None and not self._is_held(key):
                if key not in self._recent:
                    self._recent[key] = request
                    self._recent_bytes += request.nbytes
                self._recent.move_to_end(key)
        while self._recent_bytes > _RECENT_BYTES or len(self._recent) > _RECENT_DOCUMENTS:
            self._recent_bytes -= self._recent.popitem(last=False)[1].nbytes

    def _cancel(self, requests: dict[int, _Request]) -> None:
        with self._lock:
            for key, request in requests.items():
                if not self._is_held(key):
                    self._queue.pop(request, None)

    def _finish(self, requests: list[_Request], should_stop: Callable[[], bool] = lambda: False) -> None:
        for request in requests:
            if request.done.is_set() and request.error is not None:
                # It failed ahead of its step, and the server may have come back since.
                request.error = None
                request.done.clear()
                self._submit(request)
        with self._lock:
            for request in reversed(requests):  # What is needed now goes before what later steps need.
                if request in self._queue:
                    self._queue.move_to_end(request, last=False)
        for request in requests:
            # A fetch has its own time limit, and ends in a checkpoint, whereas the watchdog kills the process.
            while not request.done.is_set():
                with self._world.watchdog.paused():
                    if not request.done.wait(_POLL_SECONDS) and should_stop():
                        raise TeacherUnavailable("The run was stopped while it waited for the teacher.")
            if request.error is not None:
                raise request.error

    def _submit(self, request: _Request) -> _Request:
        with self._lock:
            self._queue[request] = None
            if len(self._workers) < self._num_workers:
                # A daemon, unlike a ThreadPoolExecutor's thread, so that a silent server cannot block the exit.
                worker = threading.Thread(target=self._work, name="teacher prefetch", daemon=True)
                self._workers.add(worker)
                worker.start()
        return request

    def _work(self) -> None:
        device = self._world.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # A new thread starts on GPU 0, where pinning would open a context.
        while True:
            with self._lock:
                if not self._queue:
                    self._workers.discard(threading.current_thread())
                    return
                request, _ = self._queue.popitem(last=False)
            try:
                tensors = self._fetch(request.document)
                request.tensors = [
                    tensor.pin_memory() if device.type == "cuda" else tensor for tensor in tensors
                ]
            except Exception as error:  # It is raised in the thread that needs the output.
                request.error = error
            request.done.set()


class PrefetchingTeacher(TeacherBackend):
    """For a subclass whose `load` sets `prefetcher`."""

    prefetcher: Prefetcher

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        self.prefetcher.prefetch(step, documents)

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        self.prefetcher.wait(step, should_stop)

    def release(self, step: Hashable) -> None:
        self.prefetcher.release(step)


class Prefetches(Protocol):
    """One teacher's back end, or all the teachers of a run."""

    lookahead: int

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None: ...

    def release(self, step: Hashable) -> None: ...


def prefetching(
    teacher: Prefetches, items: Iterable[T], documents_of: Callable[[T], Sequence[Document]]
) -> Generator[tuple[Hashable, T], None, None]:
    """Yields each item with its key for `teacher.wait`, while the teacher fetches the next `lookahead` items."""
    remaining = iter(items)
    fetching: deque[tuple[Hashable, T]] = deque()
    try:
        while True:
            for item in itertools.islice(remaining, 1 + teacher.lookahead - len(fetching)):
                fetching.append((key := object(), item))
                teacher.prefetch(key, documents_of(item))
            if not fetching:
                return
            yield fetching[0]
            teacher.release(fetching.popleft()[0])
    finally:
        for unused, _ in fetching:
            teacher.release(unused)


_prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Python aborts if a daemon thread is inside torch when the interpreter shuts down."""
    for prefetcher in list(_prefetchers):
        prefetcher.close()

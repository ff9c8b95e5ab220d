"""Replays decode steps as CUDA graphs, once each graph has matched the eager step on inputs it was not captured on."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tt_ext.errors import first_line
from tt_ext.runtime.logging import logger

Step = Callable[[], Tensor]
"""Reads its inputs from tensors that stay in place, and returns logits. Running it twice changes nothing more."""

# Of the norm of a sequence's logits. Both run the same kernels, so only atomic additions make them differ.
_TOLERANCE = 0.02


class GraphBackend(Protocol):
    def waits_for_device(self, step: Step) -> bool:
        """Runs the step, and says whether the host waited for the device in it."""

    def capture(self, step: Step) -> Step: ...

    def release(self) -> None:
        """Says that the graphs captured so far will not be replayed again."""


class GraphedSteps:
    """After any failure it warns once, and all steps run eagerly from then on."""

    def __init__(self, backend: GraphBackend, model_name: str) -> None:
        self._backend, self._model_name = backend, model_name
        self.failure: str | None = None
        self._is_known_not_to_wait = False
        self._replays: dict[int, Step] = {}
        self._unchecked: set[int] = set()

    def run(self, key: int, step: Step) -> Tensor:
        """Steps with one key must have the same shapes and tensors. The result is valid until the next call."""
        if self.failure is not None:
            return step()
        if key not in self._replays:
            logits = step()  # It may compile and tune kernels, which waits for the device.
            self._capture(key, step)
            return logits
        replayed = self._replays[key]()
        if key not in self._unchecked:
            return replayed
        # The inputs have changed since the capture, so a value that was baked into the graph shows now.
        self._unchecked.remove(key)
        expected = step()
        if not _is_close(replayed, expected):
            self._fall_back("its graph did not reproduce the eager step")
        return expected

    def release(self) -> None:
        """Call it before the cache or the weights that the graphs point to are freed."""
        self._replays.clear()
        self._unchecked.clear()
        self._backend.release()

    def _capture(self, key: int, step: Step) -> None:
        # A wait during a capture is a CUDA error, after which torch's allocator and RNG may stay in capture mode.
        if not self._is_known_not_to_wait and self._backend.waits_for_device(step):
            self._fall_back("its forward pass waits for the GPU")
            return
        self._is_known_not_to_wait = True
        try:
            self._replays[key] = self._backend.capture(step)
            self._unchecked.add(key)
        except RuntimeError as error:
            self._fall_back(f"the capture failed ({first_line(error)})")

    def _fall_back(self, reason: str) -> None:
        self.failure = reason
        self.release()
        logger.warning(
            f"{self._model_name} samples without CUDA graphs, because {reason}. That is exact, but slower."
        )


def _is_close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float(), expected.float()
    is_close = (found - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)
    return bool((is_close | (~found.isfinite().all(-1) & ~expected.isfinite().all(-1))).all())


class CudaGraphBackend:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = None  # The graphs share their working memory, since only one runs at a time.

    def waits_for_device(self, step: Step) -> bool:
        thread, earlier_mode, messages = threading.get_ident(), torch.cuda.get_sync_debug_mode(), []

        def record(message: Any, *_: Any, **__: Any) -> None:
            # The debug mode covers all threads, and those that load data or write checkpoints may wait.
            if threading.get_ident() == thread:
                messages.append(str(message))

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = record
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(earlier_mode)
        return any("called a synchronizing CUDA operation" in message for message in messages)

    def capture(self, step: Step) -> Step:
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self._device)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        current = torch.cuda.current_stream(self._device)
        stream.wait_stream(current)
        try:
            # This also restores the current stream, which `torch.cuda.graph` does not do if the capture fails.
            with torch.cuda.stream(stream):
                step()  # cuBLAS allocates a workspace on its first use of a stream.
                # NCCL's watchdog and our own threads go on calling CUDA, which the default error mode forbids.
                with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
                    logits = step()
        finally:
            current.wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay

    def release(self) -> None:
        self._pool = None  # A pool cannot be used again once its last graph is gone.


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)

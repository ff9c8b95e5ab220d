"""What on-policy steps, `generate` and evaluation know of a model that samples, in this process or on a server."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from tt_ext.data.samples import Tokenizer
from tt_ext.runtime.execution_mode import ExecutionMode


@dataclass(frozen=True)
class Request:
    tokens: np.ndarray  # the prompt, of at least one token
    max_new_tokens: int  # at least 1
    seed: int | tuple[int, ...] = 0  # each from 0 to 2**32 - 1

    def uniforms(self) -> np.ndarray:
        """One random number in [0, 1) for each token that it may generate, so no sample depends on its batch."""
        return np.random.RandomState(self.seed).random_sample(self.max_new_tokens)


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # at least one, and with the stop token if there is one
    stopped: bool  # False if it ran into `max_new_tokens`, or into the end of the model's position table
    # Its next logits were not finite, so it ends early and may be empty. Only with `allow_non_finite`.
    non_finite: bool = False


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    stop_ids: Collection[int] = ()
    allowed_ids: Sequence[int] | None = None  # in increasing order. None allows all of the head's outputs.
    allow_non_finite: bool = False  # Otherwise logits that are not finite raise a `UserError`.


class Generator(Protocol):
    def generate(
        self, requests: Iterable[Request], params: SamplingParams
    ) -> Iterator[tuple[int, Completion]]:
        """Yields each completion as it ends, with the index of its request. It may read many requests ahead."""


class StudentGenerator(Generator, Protocol):
    """Samples from a model that is being trained."""

    def sync_weights(self, mode: ExecutionMode) -> None:
        """Later samples come from the weights as they are now. Every rank calls it, before each `generate`.

        `mode` is how the trainer runs the model at present, which the guard may have changed.
        """


@runtime_checkable
class RemoteGenerator(StudentGenerator, Protocol):
    """Samples in another process, which has a copy of the weights. Every rank calls each method."""

    overlaps: bool  # whether to `start` the next step's samples while this one trains
    should_stop: Callable[[], bool]  # The trainer sets it. Once it is true on any rank, all stop waiting.

    def start(self, requests: Sequence[Request], params: SamplingParams) -> None:
        """Samples in the background, from the weights as they are now. A `generate` cancels it."""

    def finish(self) -> list[Completion] | None:
        """Waits for what was started. Call it before the weights change. None if it failed, or was cancelled."""

    def cancel(self) -> None: ...

    def take_metrics(self) -> dict[str, float]:
        """Since the last call, for metrics.jsonl."""


def complete_all(
    generator: Generator, requests: Iterable[Request], params: SamplingParams
) -> list[Completion]:
    """The completions in the order of their requests."""
    by_index = dict(generator.generate(requests, params))
    return [by_index[index] for index in range(len(by_index))]


def stop_ids_of(tokenizer: Tokenizer) -> frozenset[int]:
    # Each of torchtune's tokenizers has its own names for its end tokens.
    ends = [getattr(tokenizer, name, None) for name in ("eos_id", "end_of_turn_id", "im_end_id")]
    return frozenset(token for token in (*getattr(tokenizer, "stop_tokens", ()), *ends) if token is not None)

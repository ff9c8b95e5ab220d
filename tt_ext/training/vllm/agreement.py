"""Compares vLLM's log-probabilities with the trainer's, to tell if it really computes with the student's weights."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from tt_ext.data.batch import Batch
from tt_ext.data.samples import Document, document
from tt_ext.generation.interface import Request, SamplingParams
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.training.vllm.client import Sample

# On each rank, so that the comparison costs a small part of a step.
_SAMPLES, _TOKENS_PER_SAMPLE, _TOKENS = 4, 256, 4096
_PROBE_TOKENS, _PROBE_NEW_TOKENS = 16, 2
PROBE_PARAMS = SamplingParams(temperature=2.0)  # The log-probabilities of unlikely tokens move most.
_DIVERGED = 2.0  # nats a token that the loss on the probe has risen by


class _Limits(NamedTuple):
    """Of mean absolute differences between log-probabilities."""

    gap: float  # between vLLM and the trainer, over many tokens
    noise: float  # It is added for one token, and falls with the root of their number.
    movement: float  # of the trainer's, beyond which vLLM's cannot stay the same bit for bit


_IN_FP32, _IN_HALF = _Limits(0.01, 0.02, 1e-4), _Limits(0.15, 0.5, 0.05)


class Comparison(NamedTuple):
    gap_sum: float  # over all ranks
    tokens: int
    problem: str | None  # It completes a sentence that starts with the server.


class Agreement:
    """All methods are collectives, and give every rank the same result."""

    def __init__(self, student: CausalLM, world: World, text: np.ndarray, mode: ExecutionMode) -> None:
        """Build it while the student has its initial weights. `text` is any document's tokens."""
        self.student, self.world = student, world
        self.probe = Request(np.asarray(text[:_PROBE_TOKENS]), _PROBE_NEW_TOKENS)
        self._initial_loss = self._probe_loss(mode)
        # The server's last answer to the probe, and the trainer's log-probabilities when it first came.
        self._last_probe: tuple[tuple[list[int], list[float]], np.ndarray] | None = None

    def compare(
        self, samples: Sequence[Sample], probe: Sample | None, is_half: bool, mode: ExecutionMode
    ) -> Comparison:
        """The student must have the weights that were sent. `probe` is the answer to `self.probe`, if it is new."""
        limits, chosen, problem = _IN_HALF if is_half else _IN_FP32, _chosen(samples), None
        documents = [_document(one.prompt, one.tokens[:_TOKENS_PER_SAMPLE]) for one in chosen]
        theirs = np.array([x for one in chosen for x in one.log_probs[:_TOKENS_PER_SAMPLE]])
        with self.student.evaluating():
            gaps = np.abs(self._log_probs(documents, mode) - theirs)
            if any(self.world.gather(probe is not None)):
                problem = self._staleness(probe, limits, mode)
        if len(gaps) and not gaps.mean() <= (limit := limits.gap + limits.noise / math.sqrt(len(gaps))):
            problem = (
                f"gives its samples log-probabilities that differ from the trainer's by {gaps.mean():.3g} a token, "
                f"where rounding explains up to {limit:.2g}"
            )
        sums, counts, problems = zip(*self.world.gather((float(gaps.sum()), len(gaps), problem)), strict=True)
        return Comparison(sum(sums), sum(counts), next(filter(None, problems), None))

    def has_diverged(self, mode: ExecutionMode) -> bool:
        """Such weights magnify rounding, so no two implementations agree on them."""
        return any(self.world.gather(not self._probe_loss(mode) <= self._initial_loss + _DIVERGED))

    def _staleness(self, probe: Sample | None, limits: _Limits, mode: ExecutionMode) -> str | None:
        """An update may be far smaller than the gap from rounding. But it changes the last bits of a lone request."""
        ours = self._log_probs(
            [] if probe is None else [_document(probe.prompt[:1], _after_first(probe))], mode
        )
        if probe is None:
            return None
        answer = probe.tokens, probe.log_probs
        if self._last_probe is None or self._last_probe[0] != answer:
            self._last_probe = answer, ours
        elif np.abs(ours - self._last_probe[1]).mean() > limits.movement:
            return "has stale weights: its answer to a fixed prompt is the same bit for bit, and the trainer's is not"
        return None

    def _probe_loss(self, mode: ExecutionMode) -> float:
        tokens = self.probe.tokens.tolist()
        with self.student.evaluating():
            return -float(self._log_probs([_document(tokens[:1], tokens[1:] or tokens)], mode).mean())

    def _log_probs(self, documents: Sequence[Document], mode: ExecutionMode) -> np.ndarray:
        batch = Batch.of(documents, self.world.device)
        states = forward(self.student, batch, replace(mode, compile=False, fp8_matmul=False))
        parts = zip(
            states.hidden.split(_TOKENS_PER_SAMPLE), batch.targets.split(_TOKENS_PER_SAMPLE), strict=True
        )
        values = [states.head(x).float().log_softmax(-1).gather(1, ids[:, None])[:, 0] for x, ids in parts]
        return torch.cat(values).cpu().numpy()


def _chosen(samples: Sequence[Sample]) -> list[Sample]:
    chosen, total = list[Sample](), 0
    for sample in samples[:_SAMPLES]:
        total += len(sample.prompt) + min(len(sample.tokens), _TOKENS_PER_SAMPLE)
        if not chosen or total <= _TOKENS:
            chosen.append(sample)
    return chosen


def _after_first(sample: Sample) -> list[int]:
    return sample.prompt[1:] + sample.tokens


def _document(prompt: list[int], answer: list[int]) -> Document:
    return document(prompt + answer, [False] * len(prompt) + [True] * len(answer))

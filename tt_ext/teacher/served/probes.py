"""Short requests whose answers identify a model, to compare a server with the others and with its earlier self."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tt_ext.teacher.served.endpoint import WrongModel
from tt_ext.teacher.served.protocols import Server, TopTokens
from tt_ext.teacher.served.replies import checked_states, checked_top_tokens

# Prose, code and a dialogue, because a fine-tune differs from its base model more in some than in others.
PROBE_TEXT = (
    "User: What is the capital of France, and why is it famous?\n"
    "Assistant: The capital of France is Paris. It is known for its museums and its food.\n"
    "def add(a, b):\n    return a + b\n"
    "Water boils at 100 degrees and freezes at 0, so the difference is 100 degrees."
)
# docs/served_teachers.md has the distances that were measured between quantizations and between fine-tunes.
MAX_STATE_DISTANCE = 0.15
MAX_LOG_PROB_GAP = 0.2
_MIN_OVERLAP = 0.6


@dataclass(frozen=True)
class Signature:
    """What the first server answered to the probe, in the most informative form that it offers."""

    tokens: list[int]
    states: np.ndarray | None = None
    top_tokens: list[TopTokens] | None = None  # in the place of each token but the first
    next_tokens: list[TopTokens] | None = None  # after each of `prefixes`

    def difference(self, server: Server) -> str | None:
        """Sends the probe to the server. None if it answers alike."""
        if self.states is not None:
            states = checked_states(server, self.tokens, self.states.shape[1])
            distance = state_distance(states, states.new_tensor(self.states))
            return f"its hidden states differ by {distance:.0%}" if distance > MAX_STATE_DISTANCE else None
        if self.top_tokens is not None:
            expected = self.top_tokens
            found = checked_top_tokens(server, self.tokens, len(expected[0]))
        else:
            assert self.next_tokens is not None
            expected, found = self.next_tokens, next_tokens(server, self.tokens)
        gap, overlap = compare_top_tokens(expected, found)
        if gap > MAX_LOG_PROB_GAP or overlap < _MIN_OVERLAP:
            return (
                f"its log-probabilities differ by {gap:.2f}, and {overlap:.0%} of its top tokens are the same"
            )
        return None

    def check(self, server: Server) -> None:
        if difference := self.difference(server):
            raise WrongModel(f"now runs another model than at the start ({difference})")


def prefixes(tokens: list[int]) -> list[list[int]]:
    return [tokens[: max(1, len(tokens) * part // 8)] for part in (1, 2, 3, 4)]


def next_tokens(server: Server, tokens: list[int]) -> list[TopTokens]:
    return [server.next_tokens(prefix, 10) for prefix in prefixes(tokens)]


def state_distance(found: Tensor, expected: Tensor) -> float:
    """The median token's error, relative to how much states differ between tokens.

    A model's states share a large constant part, which would hide a difference.
    """
    spread = (expected - expected.mean(0)).norm(dim=1)
    return float(((found - expected).norm(dim=1) / spread.clamp(min=1e-12)).median())


def compare_top_tokens(expected: list[TopTokens], found: list[TopTokens]) -> tuple[float, float]:
    """The mean gap in log-probability, weighted by probability, and the fraction of tokens that both list."""
    gaps, overlaps = [], []
    for one, other in zip(expected, found, strict=True):
        if one and other:
            floor = min(other.values())  # A token that is not listed has at most this.
            by_token = [abs(x - other.get(token, min(x, floor))) for token, x in one.items()]
            gaps.append(np.average(by_token, weights=[math.exp(x) + 1e-30 for x in one.values()]))
            overlaps.append(len(one.keys() & other.keys()) / len(one))
    return (float(np.mean(gaps)), float(np.mean(overlaps))) if gaps else (0.0, 1.0)

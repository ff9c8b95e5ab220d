"""Checks a server's reply for one document, so that a short, malformed or non-finite one is never trained on."""

import math

import numpy as np
import torch
from torch import Tensor

from tt_ext.losses.objective import LOG_ZERO
from tt_ext.teacher.served.endpoint import BadReply
from tt_ext.teacher.served.protocols import Server, TopTokens

# The tail is 1 minus the top k, from fp32 log-probabilities, so anything smaller is rounding.
_MIN_TAIL = 1e-7


def checked_states(server: Server, tokens: list[int], hidden_size: int) -> Tensor:
    """[tokens, hidden_size] in fp32."""
    return as_states(server.hidden_states(tokens), len(tokens), hidden_size)


def as_states(values: np.ndarray, num_tokens: int, hidden_size: int) -> Tensor:
    if values.shape not in ((num_tokens, hidden_size), (num_tokens * hidden_size,)):
        raise BadReply(
            f"returned {values.size:,} values for the states of {num_tokens:,} tokens, "
            f"and not {hidden_size:,} for each"
        )
    states = values.reshape(num_tokens, hidden_size)
    if not np.isfinite(states).all():
        raise BadReply("returned hidden states that are not finite")
    if not states.any(axis=1).all():  # llama.cpp does so for a token whose state it failed to get.
        raise BadReply("returned a hidden state of all zeros")
    return torch.from_numpy(np.require(states, np.float32, ["WRITEABLE"]))


def checked_top_tokens(server: Server, tokens: list[int], k: int) -> list[TopTokens]:
    """For each token but the first, exactly the k likeliest in its place, the likeliest first."""
    positions = server.top_tokens(tokens, k)
    if len(positions) != len(tokens) - 1:
        raise BadReply(f"returned log-probabilities for {len(positions):,} of {len(tokens) - 1:,} tokens")
    return [_likeliest(position, k) for position in positions]


def _likeliest(position: TopTokens, k: int) -> TopTokens:
    if len(position) < k:
        raise BadReply(f"returned {len(position)} log-probabilities for a token, and not {k}")
    if not all(log_prob < 1e-3 and token >= 0 for token, log_prob in position.items()):  # NaN fails too.
        raise BadReply("returned log-probabilities that are positive or not numbers")
    # vLLM adds the prompt's own token, if it is not among the top k.
    top = dict(sorted(position.items(), key=lambda entry: -entry[1])[:k])
    if not 0 < (mass := sum(map(math.exp, top.values()))) < 1.02:
        raise BadReply(f"returned probabilities that add up to {mass:.3g}")
    return top


def top_k_tensors(positions: list[TopTokens], vocab_size: int) -> list[Tensor]:
    """`TopK.log_probs` and `TopK.ids`, over the first `vocab_size` tokens."""
    ids = torch.tensor([list(position) for position in positions])
    log_probs = torch.tensor([list(position.values()) for position in positions], dtype=torch.float64)
    tail = (1 - log_probs.exp().sum(1, keepdim=True)).clamp(min=_MIN_TAIL)
    is_known = ids < vocab_size
    if not is_known.any(1).all():
        raise BadReply(f"returned only tokens beyond the vocabulary of {vocab_size:,}")
    # An id that the student lacks is replaced by a repeat of a known one, which the loss counts once.
    total = tail + (log_probs.exp() * is_known).sum(1, keepdim=True)
    first_known = is_known.int().argmax(1, keepdim=True)
    ids, log_probs = (torch.where(is_known, x, x.gather(1, first_known)) for x in (ids, log_probs))
    log_probs = torch.cat([log_probs, tail.log()], dim=1) - total.log()
    return [log_probs.clamp(min=LOG_ZERO).float(), ids.int()]

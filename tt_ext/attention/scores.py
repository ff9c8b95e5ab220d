"""What a model does to its attention scores before the softmax, and attention for scores that SDPA cannot compute."""

from typing import NamedTuple

import torch
from torch import Tensor


class ScoreOptions(NamedTuple):
    scale: float | None = None  # None is 1 / sqrt(head_dim).
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, with no value

    @property
    def fits_sdpa(self) -> bool:
        return self.soft_cap is None and self.sinks is None


PLAIN = ScoreOptions()


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, dropout: float, scores: ScoreOptions
) -> Tensor:
    """q: [b, heads, s, d]; k and v: [b, kv_heads, keys, d]; `visible` broadcasts to [b, heads, s, keys]."""
    batch, heads, length, head_dim = q.shape
    # The query heads that share a key head are stacked as one long sequence, so that no key is copied.
    by_key_head = (batch, k.shape[1], heads // k.shape[1] * length, -1)
    logits = (q.reshape(by_key_head) @ k.mT).view(batch, heads, length, -1).float()
    logits = logits * (head_dim**-0.5 if scores.scale is None else scores.scale)
    if scores.soft_cap is not None:
        logits = scores.soft_cap * torch.tanh(logits / scores.soft_cap)
    logits = logits.masked_fill(~visible, -torch.inf)
    weights = logits.softmax(-1)
    if scores.sinks is not None:
        weights = weights * share_beside_sinks(logits.logsumexp(-1), scores.sinks)
    weights = torch.dropout(weights, dropout, train=True).to(v.dtype)
    return (weights.view(by_key_head) @ v).view(batch, heads, length, -1)


def share_beside_sinks(logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The probability that the real keys keep: from [b, heads, s] and [heads] to [b, heads, s, 1]."""
    return torch.sigmoid(logsumexp - sinks.float()[:, None])[..., None]

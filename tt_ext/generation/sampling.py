"""From logits to the next token, and from tokens to the end of a completion."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.generation.interface import Request, SamplingParams

NON_FINITE = -1  # drawn in place of a token from logits that are not finite
_MIN_TEMPERATURE = 1e-5  # Below this, decoding is greedy: dividing by the temperature could overflow.
_BLOCK = 256  # tokens of the vocabulary


class TokenSampler:
    """It never waits for the device."""

    def __init__(self, params: SamplingParams, vocab_size: int, device: torch.device) -> None:
        self.params = params
        ids = np.arange(vocab_size) if params.allowed_ids is None else np.asarray(params.allowed_ids)
        self._allowed_ids = torch.from_numpy(ids).long().to(device)
        self._has_gaps = ids[-1] >= len(ids)

    def draw(self, logits: Tensor, uniforms: Tensor) -> Tensor:
        """logits: [n, vocab_size]; uniforms: [n], in float64. It inverts the cumulative distribution."""
        params, allowed = self.params, self._allowed_ids
        logits = (logits.index_select(1, allowed) if self._has_gaps else logits[:, : len(allowed)]).float()
        if params.temperature < _MIN_TEMPERATURE:
            indices = _argmax(logits)
        else:
            probs = (logits if params.temperature == 1 else logits / params.temperature).softmax(-1)
            if params.top_p < 1:
                probs = probs.masked_fill(probs < _least_kept(probs, params.top_p), 0)
            indices = _invert(probs, uniforms)
        # The maximum is NaN if any logit is.
        return allowed[indices].masked_fill(~logits.amax(-1).isfinite(), NON_FINITE)


def _argmax(logits: Tensor) -> Tensor:
    """On the CPU, NumPy's is several times as fast. The planner's fake tensors have no array."""
    if logits.is_cpu and type(logits) is Tensor:
        return torch.from_numpy(logits.detach().numpy().argmax(-1))
    return logits.argmax(-1)


def _invert(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Picks a block of tokens, and then a token in it. A running sum over the whole vocabulary is slow."""
    size = probs.shape[1]
    blocks = (F.pad(probs, (0, -size % _BLOCK)) if size % _BLOCK else probs).unflatten(1, (-1, _BLOCK))
    sums = blocks.sum(-1).double()
    cumulative = sums.cumsum(-1)
    thresholds = uniforms[:, None] * cumulative[:, -1:]
    block = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=blocks.shape[1] - 1)
    # How far into its block the threshold is. It stays in [0, 1), or rounding could pick a token of probability 0.
    share = (1 - (cumulative.gather(1, block) - thresholds) / sums.gather(1, block)).clamp_(0, 1 - 2**-50)
    within = blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0].cumsum(-1, dtype=torch.float64)
    token = torch.searchsorted(within, share * within[:, -1:], right=True)
    return token.add_(block, alpha=_BLOCK).clamp_(max=size - 1)[:, 0]


def _least_kept(probs: Tensor, top_p: float) -> Tensor:
    """[n, 1]: the probability of the last token that is needed to reach `top_p`."""
    # On the CPU, NumPy sorts a vocabulary over ten times as fast as torch does.
    ascending = torch.from_numpy(np.sort(probs.numpy())) if probs.is_cpu else probs.sort().values
    ordered = ascending.flip(-1)
    num_before = (ordered.cumsum(-1) < top_p).sum(-1, keepdim=True)
    return ordered.gather(1, num_before.clamp(max=probs.shape[1] - 1))


@dataclass(eq=False)
class Sample:
    """A request and the tokens that have been drawn for it."""

    index: int
    request: Request
    limit: int  # the number of new tokens at which its current decoder must let it go
    new_tokens: list[int] = field(default_factory=list)
    stopped: bool = False
    non_finite: bool = False

    @cached_property
    def uniforms(self) -> np.ndarray:
        return self.request.uniforms()

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self.new_tokens)

    @property
    def is_running(self) -> bool:
        return not (self.stopped or self.non_finite) and len(self.new_tokens) < self.limit

    def append(self, token: int, params: SamplingParams) -> None:
        self.non_finite, self.stopped = token == NON_FINITE, token in params.stop_ids
        if not self.non_finite:
            self.new_tokens.append(token)

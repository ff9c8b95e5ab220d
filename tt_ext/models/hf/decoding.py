"""Sampling with transformers' own cache, for a model that cannot use our packed KV cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tt_ext.models.hf.backbone import Backbone
from tt_ext.models.hf.passes import Pass
from tt_ext.runtime.execution_mode import ExecutionMode

# The newest transformers has one name for every model's cache. Older versions have one of the other two.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def cache_argument(model: Any) -> str | None:
    """The name under which a model's forward pass takes its cache, if it takes one."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), None)


class OwnCacheDecoder:
    """A `Decoder` on one left-padded batch, as in transformers' `generate`. The probe says whether it is exact."""

    def __init__(
        self, backbone: Backbone, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.backbone, self.mode = backbone, mode
        width = max(len(prompt) for prompt in prompts)
        padded = np.stack([np.pad(prompt.astype(np.int64), (width - len(prompt), 0)) for prompt in prompts])
        is_real = np.arange(width) >= np.array([[width - len(prompt)] for prompt in prompts])
        self._prompts, self._mask = (torch.from_numpy(x).long().to(device) for x in (padded, is_real))
        self._cache: Any = None
        self._cache_name = cache_argument(backbone.model) or "cache"

    def start(self) -> Tensor:
        return self._run(self._prompts)

    def keep(self, slots: list[int]) -> None:
        index = torch.tensor(slots, device=self._mask.device)
        self._mask = self._mask[index]
        self._cache.reorder_cache(index)

    def append(self, tokens: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], dim=1)
        return self._run(tokens[:, None])

    def _run(self, tokens: Tensor) -> Tensor:
        rows, width = tokens.shape
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        inputs = {
            "attention_mask": self._mask,
            "position_ids": positions,
            self._cache_name: self._cache,
            "use_cache": True,
        }
        last_tokens = torch.arange(1, rows + 1, device=tokens.device) * width - 1
        output = self.backbone([Pass(tokens, last_tokens, last_tokens, inputs)], self.mode)
        self._cache = getattr(output.model_output, self._cache_name)
        return output.hidden

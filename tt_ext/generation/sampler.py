"""Continues many prompts at once, with a KV cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.generation.kv_cache import KVCache
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.utils.execution_mode import ExecutionMode


@dataclass(frozen=True)
class Prompt:
    tokens: np.ndarray
    uniforms: (
        np.ndarray
    )  # a number in [0, 1) for each token that it may get, so no sample depends on its batch


@dataclass(frozen=True)
class Sampler:
    """Use it inside the model's `evaluating` and `gathered`."""

    model: Model
    allowed: Tensor  # the ids that may be drawn, on the model's device
    stop_ids: Collection[int]
    temperature: float  # 0 takes the likeliest token

    def complete(self, prompts: Sequence[Prompt], mode: ExecutionMode) -> list[list[int]]:
        """Each completion has at least one token, and keeps its stop token."""
        device, mode = self.allowed.device, replace(mode, compile=False)
        batch = Batch.of([document(p.tokens, np.zeros(len(p.tokens))) for p in prompts], device)
        cache = KVCache(batch.lengths, max((len(prompt.uniforms) for prompt in prompts), default=0))
        last_rows = batch.expand_index[np.cumsum(batch.lengths) - 1]
        logits = self.model.read_rows(
            batch.tokens, batch.positions, last_rows, batch.layout(cache), mode
        ).logits()
        completions: list[list[int]] = [[] for _ in prompts]
        running = list(range(len(prompts)))
        while running:
            drawn = self._draw(logits, [prompts[n].uniforms[len(completions[n])] for n in running])
            going = []
            for slot, (number, token) in enumerate(zip(running, drawn.tolist(), strict=True)):
                completions[number].append(token)
                if token not in self.stop_ids and len(completions[number]) < len(prompts[number].uniforms):
                    going.append(slot)
            if not going:
                break
            if len(going) < len(running):
                running, drawn = [running[slot] for slot in going], drawn[going]
                cache.keep(going)
            positions = cache.next_token(device)
            rows = torch.arange(len(running), device=device)
            logits = self.model.read_rows(drawn[None], positions[None], rows, cache, mode).logits()
        return completions

    def _draw(self, logits: Tensor, uniforms: list[float]) -> Tensor:
        logits = logits[:, self.allowed].float()
        if self.temperature == 0:
            return self.allowed[logits.argmax(-1)]
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        marks = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        # NaN logits give some token too; the guard then sees them in the training pass.
        return self.allowed[
            torch.searchsorted(cumulative, marks, right=True)[:, 0].clamp(max=len(self.allowed) - 1)
        ]

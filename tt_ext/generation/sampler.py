"""Continues many prompts at once, with a KV cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import document
from tt_ext.distributed.world import World
from tt_ext.generation.kv_cache import KVCache
from tt_ext.models.interface import CausalLM
from tt_ext.utils.execution_mode import ExecutionMode


@dataclass(frozen=True)
class Prompt:
    tokens: np.ndarray
    # One random number in [0, 1) for each token that it may generate, so that no sample depends on its batch.
    uniforms: np.ndarray


@dataclass(frozen=True)
class Sampler:
    """Use it inside the model's `evaluating` and `gathered`."""

    model: CausalLM
    allowed_ids: Tensor  # on the model's device
    stop_ids: Collection[int]
    temperature: float  # 0 takes the likeliest token

    @classmethod
    def of(
        cls,
        model: CausalLM,
        tokenizer: Tokenizer,
        allowed_ids: Sequence[int],
        temperature: float,
        world: World,
    ) -> "Sampler":
        # Each of torchtune's tokenizers has its own names for its end tokens.
        ends = [getattr(tokenizer, name, None) for name in ("eos_id", "end_of_turn_id", "im_end_id")]
        stop_ids = {token for token in (*getattr(tokenizer, "stop_tokens", ()), *ends) if token is not None}
        return cls(model, torch.tensor(allowed_ids, device=world.device), stop_ids, temperature)

    def complete(self, prompts: Sequence[Prompt], mode: ExecutionMode) -> list[list[int]]:
        """Each completion has at least one token, and keeps its stop token."""
        device, mode = self.allowed_ids.device, replace(mode, compile=False)
        batch = Batch.of([document(p.tokens, np.zeros(len(p.tokens))) for p in prompts], device)
        cache = KVCache(batch.lengths, max((len(prompt.uniforms) for prompt in prompts), default=0))
        last_tokens = batch.expand_index[np.cumsum(batch.lengths) - 1]
        logits = self._logits(replace(batch, loss_indices=last_tokens), batch.layout(cache), mode)
        completions: list[list[int]] = [[] for _ in prompts]
        running = list(range(len(prompts)))  # by slot of the KV cache: its prompt
        while running:
            drawn = self._draw(logits, [prompts[n].uniforms[len(completions[n])] for n in running])
            unfinished = []
            for slot, (number, token) in enumerate(zip(running, drawn.tolist(), strict=True)):
                completions[number].append(token)
                if token not in self.stop_ids and len(completions[number]) < len(prompts[number].uniforms):
                    unfinished.append(slot)
            if not unfinished:
                break
            if len(unfinished) < len(running):
                running, drawn = [running[slot] for slot in unfinished], drawn[unfinished]
                cache.keep(unfinished)
            positions, every_token = cache.next_token(device), torch.arange(len(running), device=device)
            new_tokens = replace(
                batch, tokens=drawn[None], positions=positions[None], loss_indices=every_token
            )
            logits = self._logits(new_tokens, cache, mode)
        return completions

    def _logits(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        hidden = self.model.hidden_states(batch, attention, mode)
        return self.model.head(mode).logits(hidden)

    def _draw(self, logits: Tensor, uniforms: list[float]) -> Tensor:
        """By inverting the cumulative distribution."""
        logits = logits[:, self.allowed_ids].float()
        if self.temperature == 0:
            return self.allowed_ids[logits.argmax(-1)]
        cumulative = (logits / self.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
        thresholds = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
        # The clamp gives NaN logits some token too. The guard then meets them in the training pass.
        indices = torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(
            max=len(self.allowed_ids) - 1
        )
        return self.allowed_ids[indices]

"""Continues many prompts at once, with a KV cache."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.interface import Tokenizer
from tt_ext.data.samples import document
from tt_ext.distributed.world import World
from tt_ext.generation.kv_cache import KVCache
from tt_ext.models.interface import CausalLM, Decoder, WithOwnCache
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
        mode = replace(mode, compile=False)
        decoder = self._decoder(prompts, mode)
        hidden = decoder.start()
        completions: list[list[int]] = [[] for _ in prompts]
        running = list(range(len(prompts)))  # by slot of the decoder: its prompt
        while running:
            logits = self.model.head(mode).logits(hidden)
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
                decoder.keep(unfinished)
            hidden = decoder.append(drawn)
        return completions

    def _decoder(self, prompts: Sequence[Prompt], mode: ExecutionMode) -> Decoder:
        spec, device = self.model.spec, self.allowed_ids.device
        longest = max((len(prompt.tokens) + len(prompt.uniforms) for prompt in prompts), default=0)
        may_batch = longest <= (spec.max_packed_length or longest)
        if spec.can_pack and may_batch:
            return _PackedDecoder(self.model, prompts, mode, device)
        if spec.has_own_cache and may_batch and prompts:
            return cast(WithOwnCache, self.model).own_cache_decoder([p.tokens for p in prompts], mode, device)
        return _UncachedDecoder(self.model, prompts, mode, device)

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


class _PackedDecoder:
    """One packed sequence of prompts, and then one of a new token for each of them."""

    def __init__(
        self, model: CausalLM, prompts: Sequence[Prompt], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.model, self.mode = model, mode
        self.batch = Batch.of([document(p.tokens, np.zeros(len(p.tokens))) for p in prompts], device)
        self.cache = KVCache(self.batch.lengths, max((len(prompt.uniforms) for prompt in prompts), default=0))

    def start(self) -> Tensor:
        batch = self.batch
        last_tokens = batch.expand_index[np.cumsum(batch.lengths) - 1]
        return self.model.hidden_states(
            replace(batch, loss_indices=last_tokens), batch.layout(self.cache), self.mode
        )

    def keep(self, slots: list[int]) -> None:
        self.cache.keep(slots)

    def append(self, tokens: Tensor) -> Tensor:
        positions, every_token = (
            self.cache.next_token(tokens.device),
            torch.arange(len(tokens), device=tokens.device),
        )
        new_tokens = replace(
            self.batch, tokens=tokens[None], positions=positions[None], loss_indices=every_token
        )
        return self.model.hidden_states(new_tokens, self.cache, self.mode)


class _UncachedDecoder:
    """For a model with no cache that we can use. It runs the whole sequence again for each token."""

    def __init__(
        self, model: CausalLM, prompts: Sequence[Prompt], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.model, self.mode, self.device = model, mode, device
        self.sequences = [prompt.tokens.tolist() for prompt in prompts]

    def start(self) -> Tensor:
        # A supervised placeholder at the end asks for the hidden state of the token before it.
        documents = [document([*tokens, 0], [False] * len(tokens) + [True]) for tokens in self.sequences]
        batch = Batch.of(documents, self.device)
        return self.model.hidden_states(batch, batch.layout(PackedAttention(batch.lengths)), self.mode)

    def keep(self, slots: list[int]) -> None:
        self.sequences = [self.sequences[slot] for slot in slots]

    def append(self, tokens: Tensor) -> Tensor:
        for sequence, token in zip(self.sequences, tokens.tolist(), strict=True):
            sequence.append(token)
        return self.start()

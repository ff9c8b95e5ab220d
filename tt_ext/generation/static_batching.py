"""Sampling in whole batches, for a model or a length that cannot use our KV cache. It syncs for each token."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.generation.sampling import Sample, TokenSampler
from tt_ext.models.interface import CausalLM, Decoder, WithOwnCache
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World


def run_static_batch(
    model: CausalLM,
    mode: ExecutionMode,
    world: World,
    sampler: TokenSampler,
    samples: Sequence[Sample],
    use_own_cache: bool,
) -> Iterator[Sample]:
    """Yields each sample when it is no longer running. They may have new tokens already."""
    sequences = [np.array([*sample.request.tokens, *sample.new_tokens]) for sample in samples]
    decoder: Decoder
    if use_own_cache:
        decoder = cast(WithOwnCache, model).own_cache_decoder(sequences, mode, world.device)
    else:
        decoder = _UncachedDecoder(model, sequences, mode, world.device)
    head, hidden = model.head(mode), decoder.start()
    while True:
        world.watchdog.progress("sampling")
        uniforms = np.array([sample.uniforms[len(sample.new_tokens)] for sample in samples])
        drawn = sampler.draw(head.logits(hidden), torch.from_numpy(uniforms).to(world.device))
        for sample, token in zip(samples, drawn.tolist(), strict=True):
            sample.append(token, sampler.params)
        kept = [slot for slot, sample in enumerate(samples) if sample.is_running]
        yield from [sample for sample in samples if not sample.is_running]
        if not kept:
            return
        if len(kept) < len(samples):
            samples, drawn = [samples[slot] for slot in kept], drawn[kept]
            decoder.keep(kept)
        hidden = decoder.append(drawn)


class _UncachedDecoder:
    """A `Decoder` that runs the whole sequences again for each token."""

    def __init__(
        self, model: CausalLM, sequences: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.model, self.mode, self.device = model, mode, device
        self.sequences = [sequence.tolist() for sequence in sequences]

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

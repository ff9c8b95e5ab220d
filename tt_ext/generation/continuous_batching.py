"""Continuous batching: when a sample ends, the next prompt takes over its slot of the KV cache.

On a GPU, launching kernels costs more than running them. So every slot takes part in each decode step, which keeps
the shapes fixed for a CUDA graph, and the host looks at the tokens only after several steps. On the CPU, arithmetic
is the cost, so each step covers just the running samples.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import common_prefix_length
from tt_ext.generation.compiled_passes import CompiledPasses
from tt_ext.generation.cuda_graphs import GraphedSteps
from tt_ext.generation.kernel_attention import TritonDecode, TritonPrefill
from tt_ext.generation.sampling import Sample, TokenSampler
from tt_ext.generation.slot_cache import (
    DecodeAttention,
    KVCache,
    Prefill,
    PrefillAttention,
    SlotAttention,
    SlotGroup,
    copy_old_prefixes,
    groups_of_similar_length,
)
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import onednn
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

# In one forward pass, unless a single prompt is longer. On a CPU, larger activations only miss its caches.
PREFILL_TOKENS, CPU_PREFILL_TOKENS = 8192, 1024
STEPS_PER_SYNC = 16  # with fixed shapes
# With fixed shapes and without the Triton kernel, attention reads this many cached tokens, times a power of two.
MIN_WIDTH = 256
_MIN_SHARED_FRACTION = 0.05  # of a prompt. A cached prefix makes attention need a mask, which is slower.
# Not cuDNN, which torch prefers on an H100, and which builds a plan for every new shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_NO_TOKENS = np.zeros(0, np.int64)


def min_free_slots(num_slots: int, fixed_shapes: bool) -> int:
    """A prefill is not graphed and takes as long as many decode steps, so it waits until it has several prompts."""
    return max(1, num_slots // 8) if fixed_shapes else 1


def fixed_width(longest: int, num_steps: int, capacity: int) -> int:
    """How many cached tokens attention reads in the next `num_steps` decode steps, with fixed shapes."""
    return min(capacity, max(MIN_WIDTH, 1 << (longest + num_steps - 2).bit_length()))


@dataclass(frozen=True)
class BatcherOptions:
    mode: ExecutionMode
    prefill_tokens: int
    fixed_shapes: bool
    use_kernel: bool  # It needs `fixed_shapes`, and so do `graphs`.
    graphs: GraphedSteps | None
    passes: CompiledPasses


class ContinuousBatcher:
    def __init__(
        self, model: CausalLM, world: World, sampler: TokenSampler, cache: KVCache, options: BatcherOptions
    ) -> None:
        self.model, self.world, self.sampler, self.cache, self.options = model, world, sampler, cache, options
        self._head, self._empty_batch = model.head(options.mode), Batch.of([], world.device)
        # For each slot: its running sample, and the prompt that it has cached, which may be an ended sample's.
        self._running: dict[int, Sample] = {}
        self._cached_prompts = [_NO_TOKENS] * cache.num_slots
        # For each slot, on the device: the next input token, its position, and the last position to decode at.
        # Compiled layers would copy a row that is not aligned to 16 bytes.
        self._state = torch.zeros(
            3, cache.num_slots + cache.num_slots % 2, dtype=torch.long, device=world.device
        )
        # The random number for the token that follows each position.
        self._uniforms = self._state.new_zeros(cache.num_slots, cache.capacity, dtype=torch.float64)
        # A graph goes on reading the tensors of its capture, so none of a step's inputs may be made anew.
        self._slots = torch.arange(cache.num_slots, device=world.device)
        self._kernel_decode = (
            TritonDecode(cache, self._state[1, : cache.num_slots]) if options.use_kernel else None
        )

    def run(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yields each sample when it is no longer running. All must be new, and fit in a slot."""
        waiting, num_slots = deque(samples), self.cache.num_slots
        min_free = min_free_slots(num_slots, self.options.fixed_shapes)
        self.options.passes.check_again("decode")  # The weights may have changed.
        while waiting or self._running:
            self.world.watchdog.progress("sampling")
            if waiting and num_slots - len(self._running) >= min(min_free, len(waiting)):
                self._prefill(self._admit(waiting))
            else:
                self._decode()
            for slot in [slot for slot, sample in self._running.items() if not sample.is_running]:
                yield self._running.pop(slot)

    def _admit(self, waiting: deque[Sample]) -> list[Prefill]:
        """Gives free slots to as many waiting samples as one forward pass takes."""
        if not self.options.fixed_shapes:  # Neighbours of similar length attend in one call.
            count = min(len(waiting), self.cache.num_slots - len(self._running))
            admitted = [waiting.popleft() for _ in range(count)]
            waiting.extendleft(sorted(admitted, key=lambda sample: sample.length)[::-1])
        prompts: list[Prefill] = []
        num_tokens = 0
        for slot in range(self.cache.num_slots):
            if slot in self._running or not waiting:
                continue
            tokens = waiting[0].request.tokens
            prompt = Prefill(slot, tokens, *self._longest_cached_prefix(tokens))
            num_tokens += len(tokens) - prompt.num_cached
            if prompts and num_tokens > self.options.prefill_tokens:
                break
            prompts.append(prompt)
            self._running[slot], self._cached_prompts[slot] = waiting.popleft(), tokens
        return prompts

    def _longest_cached_prefix(self, tokens: np.ndarray) -> tuple[int, int]:
        """Its slot and its length. It leaves out the last token, whose hidden state is needed."""
        lengths = [common_prefix_length(tokens[:-1], cached) for cached in self._cached_prompts]
        slot = int(np.argmax(lengths))
        return slot, lengths[slot] if lengths[slot] >= _MIN_SHARED_FRACTION * len(tokens) else 0

    def _prefill(self, prompts: list[Prefill]) -> None:
        """Caches the prompts, and draws the first token of each."""
        prompts, samples = copy_old_prefixes(self.cache, prompts), [self._running[p.slot] for p in prompts]
        attention = (TritonPrefill if self.options.use_kernel else PrefillAttention)(self.cache, prompts)
        tokens = np.concatenate([prompt.tokens[prompt.num_cached :] for prompt in prompts]).astype(np.int64)
        positions = np.concatenate([np.arange(prompt.num_cached, len(prompt.tokens)) for prompt in prompts])
        last_tokens = self._on_device(np.cumsum(attention.lengths) - 1)
        logits = self._logits(
            "prefill", self._on_device(tokens), self._on_device(positions), last_tokens, attention
        )
        drawn = self.sampler.draw(
            logits, self._on_device(np.array([sample.uniforms[0] for sample in samples]))
        )
        uniforms = np.zeros((len(prompts), self.cache.capacity))
        for row, sample, token in zip(uniforms, samples, drawn.tolist(), strict=True):
            row[sample.length - 1 :][: sample.limit] = sample.uniforms[: sample.limit]
            sample.append(token, self.sampler.params)
        self._uniforms[self._on_device(np.array([prompt.slot for prompt in prompts]))] = self._on_device(
            uniforms
        )

    def _decode(self) -> None:
        """Runs decode steps, and then reads their tokens. What a slot draws after its sample's end is dropped."""
        samples = self._running.values()
        if self.options.fixed_shapes:
            num_steps = min(STEPS_PER_SYNC, max(sample.limit - len(sample.new_tokens) for sample in samples))
            num_slots, width = self.cache.num_slots, self.cache.capacity
            if not self.options.use_kernel:
                width = fixed_width(max(sample.length for sample in samples), num_steps, width)
            groups = [SlotGroup(slice(num_slots), 1, width)]
        else:
            self._move_to_first_slots()
            num_steps, num_slots = 1, len(samples)
            groups = groups_of_similar_length(self.cache, [self._running[n].length for n in range(num_slots)])
        self._upload_state()
        tokens, positions, last_positions = self._state[:, :num_slots]
        slots, graphs = self._slots[:num_slots], self.options.graphs
        attention = self._kernel_decode or DecodeAttention(self.cache, slots, positions, groups)

        def step() -> Tensor:
            return self._logits("decode", tokens, positions, slots, attention)

        drawn = []
        for _ in range(num_steps):
            logits = step() if graphs is None else graphs.run(groups[0].longest, step)
            drawn.append(self.sampler.draw(logits, self._uniforms[slots, positions]))
            tokens.copy_(drawn[-1].clamp(min=0))
            positions.add_(1).clamp_(max=last_positions)
        by_slot = torch.stack(drawn, dim=1).tolist()
        for slot, sample in self._running.items():
            for token in by_slot[slot]:
                if sample.is_running:
                    sample.append(token, self.sampler.params)

    def _upload_state(self) -> None:
        state = np.zeros(self._state.shape, np.int64)
        for slot in range(self.cache.num_slots):
            if (sample := self._running.get(slot)) is not None:
                last_position = len(sample.request.tokens) + sample.limit - 2
                state[:, slot] = sample.new_tokens[-1], sample.length - 1, last_position
            elif self.options.fixed_shapes:  # A free slot decodes at position 0, which overwrites its prompt.
                self._cached_prompts[slot] = _NO_TOKENS
        self._state.copy_(torch.from_numpy(state))

    def _move_to_first_slots(self) -> None:
        count = len(self._running)
        free = [slot for slot in range(count) if slot not in self._running]
        for source, target in zip([slot for slot in self._running if slot >= count], free, strict=True):
            self.cache.move(source, target)
            self._uniforms[target] = self._uniforms[source]
            self._running[target] = self._running.pop(source)
            self._cached_prompts[target] = self._cached_prompts[source]

    def _logits(
        self, kind: str, tokens: Tensor, positions: Tensor, output_indices: Tensor, attention: SlotAttention
    ) -> Tensor:
        # Dynamo would compile again for a view of a tensor of another shape, which `detach` hides.
        batch = replace(
            self._empty_batch,
            tokens=tokens[None],
            positions=positions[None].detach(),
            loss_indices=output_indices,
        )
        mode = self.options.mode
        if len(tokens) == 1:  # Dynamo would compile the layers again for it.
            mode = replace(mode, compile=False)

        def forward(attention: PackedAttention, mode: ExecutionMode) -> Tensor:
            hidden = self.model.hidden_states(batch, attention, mode)
            is_faster = hidden.is_cpu and mode.precision == "stored" and onednn.is_available()
            with onednn.OneDnnLinears() if is_faster else nullcontext():
                return self._head.logits(hidden)

        with sdpa_kernel(_SDPA_BACKENDS):
            return self.options.passes.run(kind, forward, attention, mode)

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.world.device)

"""Continuous batching: when a sample ends, the next prompt takes over its slot of the KV cache.

On a GPU, launching kernels costs more than running them. So every slot takes part in each decode step, which keeps
the shapes fixed for a CUDA graph, and the host looks at the tokens only after several steps. On the CPU, arithmetic
is the cost, so each step covers just the running samples.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import common_prefix_length
from tt_ext.generation.cuda_graphs import GraphedSteps
from tt_ext.generation.sampling import Sample, TokenSampler
from tt_ext.generation.slot_cache import DecodeAttention, KVCache, Prefill, PrefillAttention
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World

PREFILL_TOKENS = 4096  # in one forward pass, unless a single prompt is longer
STEPS_PER_SYNC = 16  # with fixed shapes
# With fixed shapes, attention reads this many cached tokens, times a power of two.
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


class ContinuousBatcher:
    def __init__(
        self,
        model: CausalLM,
        mode: ExecutionMode,
        world: World,
        sampler: TokenSampler,
        cache: KVCache,
        fixed_shapes: bool,
        graphs: GraphedSteps | None,
    ) -> None:
        self.model, self.mode, self.world, self.sampler, self.cache = model, mode, world, sampler, cache
        self.fixed_shapes, self.graphs = fixed_shapes, graphs
        self._head, self._empty_batch = model.head(mode), Batch.of([], world.device)
        # For each slot: its running sample, and the prompt that it has cached, which may be an ended sample's.
        self._running: dict[int, Sample] = {}
        self._cached_prompts = [_NO_TOKENS] * cache.num_slots
        # For each slot, on the device: the next input token, its position, and the last position to decode at.
        self._state = torch.zeros(3, cache.num_slots, dtype=torch.long, device=world.device)
        # The random number for the token that follows each position.
        self._uniforms = self._state.new_zeros(cache.num_slots, cache.capacity, dtype=torch.float64)
        # A graph goes on reading the tensors of its capture, so none of a step's inputs may be made anew.
        self._slots = torch.arange(cache.num_slots, device=world.device)

    def run(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yields each sample when it is no longer running. All must be new, and fit in a slot."""
        waiting, num_slots = deque(samples), self.cache.num_slots
        min_free = min_free_slots(num_slots, self.fixed_shapes)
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
        prompts: list[Prefill] = []
        num_tokens = 0
        for slot in range(self.cache.num_slots):
            if slot in self._running or not waiting:
                continue
            tokens = waiting[0].request.tokens
            prompt = Prefill(slot, tokens, *self._longest_cached_prefix(tokens))
            num_tokens += len(tokens) - prompt.num_cached
            if prompts and num_tokens > PREFILL_TOKENS:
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
        attention, samples = PrefillAttention(self.cache, prompts), [self._running[p.slot] for p in prompts]
        tokens = np.concatenate([prompt.tokens[prompt.num_cached :] for prompt in prompts]).astype(np.int64)
        positions = np.concatenate([np.arange(prompt.num_cached, len(prompt.tokens)) for prompt in prompts])
        last_tokens = self._on_device(np.cumsum(attention.lengths) - 1)
        logits = self._logits(self._on_device(tokens), self._on_device(positions), last_tokens, attention)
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
        longest = max(sample.length for sample in samples)
        if self.fixed_shapes:
            num_steps = min(STEPS_PER_SYNC, max(sample.limit - len(sample.new_tokens) for sample in samples))
            num_slots = self.cache.num_slots
            width = fixed_width(longest, num_steps, self.cache.capacity)
        else:
            self._move_to_first_slots()
            num_steps, num_slots, width = 1, len(samples), longest
        self._upload_state()
        tokens, positions, last_positions = self._state[:, :num_slots]
        slots = self._slots[:num_slots]
        attention = DecodeAttention(self.cache, slots, positions, width)

        def step() -> Tensor:
            attention.begin_pass()
            return self._logits(tokens, positions, slots, attention)

        drawn = []
        for _ in range(num_steps):
            logits = step() if self.graphs is None else self.graphs.run(width, step)
            drawn.append(self.sampler.draw(logits, self._uniforms[slots, positions]))
            tokens.copy_(drawn[-1].clamp(min=0))
            positions.add_(1).clamp_(max=last_positions)
        by_slot = torch.stack(drawn, dim=1).tolist()
        for slot, sample in self._running.items():
            for token in by_slot[slot]:
                if sample.is_running:
                    sample.append(token, self.sampler.params)

    def _upload_state(self) -> None:
        state = np.zeros((3, self.cache.num_slots), np.int64)
        for slot in range(self.cache.num_slots):
            if (sample := self._running.get(slot)) is not None:
                last_position = len(sample.request.tokens) + sample.limit - 2
                state[:, slot] = sample.new_tokens[-1], sample.length - 1, last_position
            elif self.fixed_shapes:  # A free slot decodes at position 0, which overwrites its prompt.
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
        self, tokens: Tensor, positions: Tensor, output_indices: Tensor, attention: PackedAttention
    ) -> Tensor:
        batch = replace(
            self._empty_batch, tokens=tokens[None], positions=positions[None], loss_indices=output_indices
        )
        with sdpa_kernel(_SDPA_BACKENDS):
            return self._head.logits(self.model.hidden_states(batch, attention, self.mode))

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.world.device)

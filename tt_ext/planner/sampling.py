"""The time that sampling takes: in our own sampler, in vLLM on the training GPUs, or in a vLLM server."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tt_ext.config.schema import OnPolicyConfig
from tt_ext.data.samples import common_prefix_length
from tt_ext.generation.continuous_batching import (
    CPU_PREFILL_TOKENS,
    PREFILL_TOKENS,
    STEPS_PER_SYNC,
    fixed_width,
    min_free_slots,
)
from tt_ext.generation.local import MEMORY_FRACTION
from tt_ext.planner.roofline import Cost, ModelCosts, Shape, in_parallel, total
from tt_ext.planner.simulation import VLLM_OWN_BYTES, Footprint

PREFILL, DECODE, SENDING = "sampling: prefill", "sampling: decode", "sampling: sending weights"
# These are assumptions, like the rates in roofline.py.
FILE_RATE = 2e9  # bytes a second, to write the weights for vLLM, and again for vLLM to read them
WAKE_SECONDS = 2  # for vLLM to take its memory back, and to free it again
_VLLM_KERNELS = 12  # in a layer
_COMPILED_KERNELS = 17  # in a layer of our own sampler, as counted on the null GPU
_SERVER_SHARE = 0.9  # of its GPU's memory, which is vLLM's default
_PASSES_PER_CAPTURE = 4  # that the host launches to capture a CUDA graph and to check it
_BYTES_PER_LOGIT = 20  # to draw a token
BYTES_PER_MERGED_WEIGHT = 40  # to add an adapter in fp32, and round the sum


class Sample(NamedTuple):
    prompt: np.ndarray
    new_tokens: int


class SamplingCosts:
    def __init__(
        self,
        student: ModelCosts,
        settings: OnPolicyConfig,
        compiles: bool,
        footprint: Footprint,
        server_gpus: int,
    ) -> None:
        self.student, self.device, self.settings = student, student.device, settings
        self.server_gpus = server_gpus if settings.uses_vllm and settings.url else 0
        self._gpu = self.device.hardware.gpu
        # None is eager.
        self._layer_kernels = _COMPILED_KERNELS if compiles and self._gpu else None
        if settings.uses_vllm:
            self._layer_kernels = _VLLM_KERNELS
        self._cache_tokens = footprint.cache_tokens or self._estimated_cache_tokens(footprint)

    def of(self, by_rank: Sequence[Sequence[Sample]]) -> Cost:
        """Until every rank has its samples."""
        samples = list(itertools.chain(*by_rank))
        if not samples:
            return Cost()
        cost = Cost(counts={"samples": len(samples), "sampled_tokens": sum(x.new_tokens for x in samples)})
        if not self.settings.uses_vllm:
            return cost + in_parallel([self._in_own_sampler(own) for own in by_rank])
        in_flight = self.settings.batch_size
        if gpus := self.server_gpus:
            in_flight = math.ceil(in_flight * len(by_rank) / gpus)
            by_rank = [samples[index::gpus] for index in range(gpus)]
        return cost + self._sending() + in_parallel([self._in_vllm(own, in_flight) for own in by_rank])

    def beside(self, sampling: Cost, step_seconds: float) -> Cost:
        """What a step waits for. A server may sample the next step while this one trains."""
        if not (self.server_gpus and self.settings.overlap):
            return sampling
        busy = {part: sampling.seconds.get(part, 0.0) for part in (PREFILL, DECODE)}
        share = max(0.0, 1 - step_seconds / sum(busy.values())) if any(busy.values()) else 0
        waiting = {part: share * seconds for part, seconds in busy.items()}
        return Cost(sampling.seconds | waiting, sampling.flops, sampling.counts)

    def _estimated_cache_tokens(self, footprint: Footprint) -> float:
        """Where the simulation has not sampled."""
        memory, student = self.device.hardware.memory, self.student
        if self.server_gpus:
            free = _SERVER_SHARE * memory - student.spec.num_params * self.device.itemsize - VLLM_OWN_BYTES
        else:
            held = sum(footprint.parts.get(name, 0) for name in ("student", "teacher", "optimizer"))
            free = MEMORY_FRACTION * (memory - held)
        return free / max(1, student.cache_bytes_per_token)

    def _merging(self, part: str) -> Cost:
        student = self.student
        if not (student.spec.has_adapters or student.packed_bytes):
            return Cost()
        return self.device.work(part, traffic=student.spec.num_params * BYTES_PER_MERGED_WEIGHT)

    def _sending(self) -> Cost:
        student = self.student
        if student.has_plain_adapters:
            cost, weights = Cost(), student.trained
        else:
            cost, weights = self._merging(SENDING), student.spec.num_params
        seconds = 2 * weights * self.device.itemsize / FILE_RATE
        return cost + Cost({SENDING: seconds + (0 if self.server_gpus else WAKE_SECONDS)})

    def _in_vllm(self, samples: Sequence[Sample], in_flight: int) -> Cost:
        """Its paged cache takes a sample when there is room for all of its tokens."""
        waiting, steps_by_rows, cached = deque(samples), Counter[int](), 0
        running: list[tuple[int, int]] = []  # each one's length, and the tokens that it has yet to draw
        while waiting or running:
            while waiting and len(running) < in_flight:
                prompt, new_tokens = waiting[0]
                if running and sum(a + b for a, b in running) + len(prompt) + new_tokens > self._cache_tokens:
                    break
                running.append((len(waiting.popleft().prompt) + 1, new_tokens - 1))
            steps = min(left for _, left in running)
            steps_by_rows[len(running)] += steps
            cached += _tokens_read(running, steps)
            running = [(length + steps, left - steps) for length, left in running if left > steps]
        prompts = [sample.prompt for sample in samples]
        # Prompts share their passes with one another, and with the decode steps.
        prefill = self._prefill(prompts, sum(_uncached_lengths(prompts))) if prompts else Cost()
        decode = total(self._decode_step(rows) * steps for rows, steps in steps_by_rows.items())
        return prefill.as_part(PREFILL) + (decode + self._reading(cached)).as_part(DECODE)

    def _in_own_sampler(self, samples: Sequence[Sample]) -> Cost:
        if not samples:
            return Cost()
        size, cost = self.settings.batch_size, self._merging(PREFILL)
        if not self.student.spec.can_use_kv_cache:
            batches = (samples[start : start + size] for start in range(0, len(samples), size))
            return cost + total(map(self._static_batch, batches))
        capacity = max(len(sample.prompt) for sample in samples) + self.settings.max_new_tokens
        slots = max(1, min(size, len(samples), int(self._cache_tokens / capacity)))
        return cost + self._continuous_batch(samples, slots, capacity)

    def _continuous_batch(self, samples: Sequence[Sample], slots: int, capacity: int) -> Cost:
        gpu, launched, prefill = self._gpu, self.device.launched, Cost()
        waiting = deque(zip(samples, _uncached_lengths([sample.prompt for sample in samples]), strict=True))
        running: list[tuple[int, int]] = []  # each one's length, and the tokens that it has yet to draw
        steps_by_rows, cached, graphs = Counter[int](), 0, set[int]()
        while waiting or running:
            if waiting and slots - len(running) >= min(min_free_slots(slots, bool(gpu)), len(waiting)):
                prompts, tokens = list[np.ndarray](), 0
                while waiting and len(running) < slots:
                    (prompt, new_tokens), uncached = waiting[0]
                    if prompts and tokens + uncached > (PREFILL_TOKENS if gpu else CPU_PREFILL_TOKENS):
                        break
                    waiting.popleft()
                    prompts.append(prompt)
                    tokens += uncached
                    running.append((len(prompt) + 1, new_tokens - 1))
                prefill += launched(self._prefill(prompts, tokens))
            else:
                # On a GPU every slot runs, and the host sees only after some steps that a sample has ended.
                lefts = [left for _, left in running]
                steps = min(STEPS_PER_SYNC, max(lefts)) if gpu else min(lefts)
                steps_by_rows[slots if gpu else len(running)] += steps
                if gpu and gpu.capability < (8, 0):  # With no Triton kernel, every slot is read at one width.
                    graphs.add(width := fixed_width(max(running)[0], steps, capacity))
                    cached += steps * slots * width
                else:
                    graphs.add(capacity)
                    cached += _tokens_read(running, steps)
                running = [(length + steps, left - steps) for length, left in running]
            running = [(length, left) for length, left in running if left > 0]
        if gpu:
            step = self._decode_step(slots)
            captures = Cost(launched(step).seconds) * (len(graphs) * _PASSES_PER_CAPTURE)
            decode = step * steps_by_rows[slots] + captures
        else:
            decode = total(launched(self._decode_step(rows)) * steps for rows, steps in steps_by_rows.items())
        return prefill.as_part(PREFILL) + (decode + self._reading(cached)).as_part(DECODE)

    def _static_batch(self, samples: Sequence[Sample]) -> Cost:
        """For a model that cannot use our cache. It has no CUDA graph, and the batch waits for its longest answer."""
        lengths, answers = np.array([(len(prompt), new_tokens) for prompt, new_tokens in samples]).T
        launched = self.device.launched
        cost, drawn = launched(self._forward(_padded(lengths), None)).as_part(PREFILL), 1
        for end in np.unique(answers[answers > 1]).tolist():
            halfway = lengths[answers >= end] + (drawn + end) // 2
            if self.student.has_own_cache:
                rows = len(halfway)
                step = self._forward(Shape(rows, rows, []), None) + self._reading(rows * int(halfway.max()))
            else:
                step = self._forward(_padded(halfway), None)
            cost += launched(step + Cost(counts={"decode_steps": 1})).as_part(DECODE) * (end - drawn)
            drawn = end
        return cost

    def _prefill(self, prompts: Sequence[np.ndarray], uncached: int) -> Cost:
        return self._forward(Shape(uncached, len(prompts), list(map(len, prompts))), self._layer_kernels)

    def _decode_step(self, rows: int) -> Cost:
        """Without its attention."""
        return self._forward(Shape(rows, rows, []), self._layer_kernels) + Cost(counts={"decode_steps": 1})

    def _reading(self, cached_tokens: int) -> Cost:
        """The attention of decode steps. What a sliding window saves is not counted."""
        flops, traffic = self.student.base_model.of_attention([1]), self.student.cache_bytes_per_token
        return self.device.work(DECODE, flops, traffic) * cached_tokens

    def _forward(self, shape: Shape, layer_kernels: int | None) -> Cost:
        """With the adapters merged into the weights. It draws a token for each of the outputs."""
        student, device = self.student, self.device
        flops, spec = student.base_model, student.spec
        head_traffic = spec.vocab_size * (
            spec.hidden_size * device.itemsize + shape.outputs * _BYTES_PER_LOGIT
        )
        return (
            student.run_layers(DECODE, shape, flops, layer_kernels is not None, layer_kernels=layer_kernels)
            + student.attend(DECODE, shape.lengths, flops)
            + device.work(DECODE, flops.per_supervised_token * shape.outputs, head_traffic)
        )


def _uncached_lengths(prompts: Sequence[np.ndarray]) -> list[int]:
    """The previous prompt stands for all that are cached, which finds a common system prompt."""
    pairs = itertools.pairwise([prompts[0][:0], *prompts])
    return [len(prompt) - common_prefix_length(prompt[:-1], previous) for previous, prompt in pairs]


def _tokens_read(running: Sequence[tuple[int, int]], steps: int) -> int:
    """From the cache, by so many decode steps, in each of which every sample grows by one."""
    return steps * sum(length for length, _ in running) + len(running) * steps * (steps - 1) // 2


def _padded(lengths: np.ndarray) -> Shape:
    width, rows = int(lengths.max()), len(lengths)
    return Shape(rows * width, rows, [width] * rows)

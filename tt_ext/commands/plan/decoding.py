"""The time of sampling. It schedules the prompts as generation/ does, with only their lengths."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from tt_ext.commands.plan.roofline import Cost, ModelCosts, Shape, total
from tt_ext.data.samples import common_prefix_length
from tt_ext.generation.continuous_batching import PREFILL_TOKENS, STEPS_PER_SYNC, fixed_width, min_free_slots
from tt_ext.generation.local import MEMORY_FRACTION

PREFILL, DECODE = "sampling: prefill", "sampling: decode"
_KERNELS_PER_PROMPT = 7  # in each layer of a prefill, which attends to one prompt at a time
_PASSES_PER_CAPTURE = 4  # that the host launches to capture a CUDA graph and to check it
_BYTES_PER_LOGIT = 48  # to draw a token: softmax in fp32, and its running sum in float64
_BYTES_PER_MERGED_WEIGHT = 40  # to add an adapter in fp32, and round the sum


def sampling_cost(
    student: ModelCosts,
    prompts: Sequence[np.ndarray],
    answers: Sequence[int],
    max_new_tokens: int,
    batch_size: int,
    free_bytes: float,
) -> Cost:
    """One rank's. `answers` has each sample's length, and `free_bytes` is what weights and optimizer leave."""
    if not prompts:
        return Cost()
    cost = Cost(counts={"samples": len(prompts), "sampled_tokens": sum(answers)})
    if student.spec.has_adapters or student.packed_bytes:
        cost += student.device.work(PREFILL, traffic=student.spec.num_params * _BYTES_PER_MERGED_WEIGHT)
    if not student.spec.can_pack:
        lengths, new = np.array([len(prompt) for prompt in prompts]), np.array(answers)
        batches = (slice(start, start + batch_size) for start in range(0, len(prompts), batch_size))
        return cost + total(_static_batch(student, lengths[batch], new[batch]) for batch in batches)
    capacity, slots = max(map(len, prompts)) + max_new_tokens, min(batch_size, len(prompts))
    while slots > 1 and slots * capacity * student.cache_bytes_per_token > MEMORY_FRACTION * free_bytes:
        slots //= 2
    return cost + _continuous_batch(student, prompts, answers, slots, capacity)


def _continuous_batch(
    student: ModelCosts, prompts: Sequence[np.ndarray], answers: Sequence[int], slots: int, capacity: int
) -> Cost:
    device, cost = student.device, Cost()
    is_gpu = device.hardware.gpu is not None
    waiting = deque(zip(prompts, answers, strict=True))
    running: list[tuple[int, int]] = []  # each one's length, and the tokens that it has yet to draw
    previous, captured = prompts[0][:0], set()
    while waiting or running:
        if waiting and slots - len(running) >= min(min_free_slots(slots, is_gpu), len(waiting)):
            lengths, tokens = list[int](), 0
            while waiting and len(running) < slots:
                prompt, answer = waiting[0]
                # The previous prompt stands for all that are cached, which finds a common system prompt.
                uncached = len(prompt) - common_prefix_length(prompt[:-1], previous)
                if lengths and tokens + uncached > PREFILL_TOKENS:
                    break
                previous, tokens = waiting.popleft()[0], tokens + uncached
                lengths.append(len(prompt))
                running.append((len(prompt) + 1, answer - 1))
            apart = device.work(PREFILL, kernels=len(lengths) * student.layers * _KERNELS_PER_PROMPT)
            prefill = _forward(student, Shape(tokens, len(lengths), lengths)) + apart
            cost += device.launched(prefill).as_part(PREFILL)
        else:
            longest, (soonest, latest) = max(running)[0], (f(n for _, n in running) for f in (min, max))
            if is_gpu:
                # Every slot runs, at one width, and the host sees only after some steps that a sample has ended.
                steps = min(STEPS_PER_SYNC, latest)
                width = fixed_width(longest, steps, capacity)
                step = _decode_step(student, slots, width)
                if width not in captured:
                    captured.add(width)
                    cost += Cost(device.launched(step).as_part(DECODE).seconds) * _PASSES_PER_CAPTURE
            else:
                steps = soonest
                step = device.launched(_decode_step(student, len(running), longest + steps // 2))
            cost += step.as_part(DECODE) * steps
            running = [(length + steps, left - steps) for length, left in running]
        running = [(length, left) for length, left in running if left > 0]
    return cost


def _static_batch(student: ModelCosts, lengths: np.ndarray, answers: np.ndarray) -> Cost:
    """For a model that cannot use our cache. It has no CUDA graph, and the batch waits for its longest answer."""
    launched = student.device.launched
    cost, drawn = launched(_forward(student, _padded(lengths))).as_part(PREFILL), 1
    for end in np.unique(answers[answers > 1]).tolist():
        halfway = lengths[answers >= end] + (drawn + end) // 2
        if student.has_own_cache:
            step = _decode_step(student, len(halfway), int(halfway.max()))
        else:
            step = _forward(student, _padded(halfway)) + Cost(counts={"decode_steps": 1})
        cost += launched(step).as_part(DECODE) * (end - drawn)
        drawn = end
    return cost


def _padded(lengths: np.ndarray) -> Shape:
    width, rows = int(lengths.max()), len(lengths)
    return Shape(rows * width, rows, [width] * rows)


def _decode_step(student: ModelCosts, rows: int, width: int) -> Cost:
    """A sliding window saves nothing here: it is a mask over all `width` cached tokens."""
    flops, traffic = student.base_model.of_attention([1]), student.cache_bytes_per_token
    cache = student.device.work(DECODE, flops, traffic) * (rows * width)
    return _forward(student, Shape(rows, rows, [])) + cache + Cost(counts={"decode_steps": 1})


def _forward(student: ModelCosts, shape: Shape) -> Cost:
    """Eager, with the adapters merged into the weights. It draws a token for each of the outputs."""
    flops, spec, device = student.base_model, student.spec, student.device
    head_traffic = spec.vocab_size * (spec.hidden_size * device.itemsize + shape.outputs * _BYTES_PER_LOGIT)
    return (
        student.run_layers(DECODE, shape, flops, compiled=False)
        + student.attend(DECODE, shape.lengths, flops)
        + device.work(DECODE, flops.per_supervised_token * shape.outputs, head_traffic)
    )

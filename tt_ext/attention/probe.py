"""Runs a back end on the real device, forward and backward: to compare it with fp32 SDPA, and to time it."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.scores import ScoreOptions
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.errors import first_line
from tt_ext.runtime.execution_mode import without_tf32
from tt_ext.runtime.torch_internals import allow_recompiles, compiling_for_any_length, kernel_limit_errors

# These span several 128-token blocks, end inside them, and include a document of one token.
_LENGTHS = (129, 1, 300, 37)
# A model's own window and soft cap, such as 4,096 and 50, change nothing in short documents with random scores.
_MAX_WINDOW, _MAX_SOFT_CAP = 21, 1.5
# A micro-batch of chats: many short documents, and a few long ones.
_TIMED_LENGTHS = (2900, 1700, *[900] * 4, *[450] * 12, *[170] * 16)
_TIMED_ROUNDS, _PASSES_PER_ROUND = 3, 4
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}  # fp32 may run as TF32
# Inductor loses the type of errors from its launcher and compile workers, so those are matched by message.
_KERNEL_LIMIT_MESSAGE = re.compile(
    r"out of resource[^\n]*?Hardware limit: ?\d+|No valid triton configs[^\n]*|PTXAS ?error[^\n]*"
    r"|Failed to find C compiler|FlashAttention[^\n]*(support|requires)[^\n]*"
    r"|FA\d flash_attention \w+ unsupported[^\n]*",
    re.IGNORECASE,
)


def probe(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool = False
) -> str | None:
    """Returns why the back end cannot be used, or None if it can. Unrecognised errors propagate."""
    soft_cap = spec.soft_cap and min(spec.soft_cap, _MAX_SOFT_CAP)
    # Most models with a sliding window also have layers without it.
    for window in (None,) if spec.window is None else (min(spec.window, _MAX_WINDOW), None):
        if failure := _compare(backend, replace(spec, window=window, soft_cap=soft_cap), device, compiled):
            return failure
    return None


def _compare(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool
) -> str | None:
    tensors = _random_tensors(sum(_LENGTHS), spec, device)
    with without_tf32():
        expected = list(_forward_then_backward(PackedAttention(_LENGTHS), [x.float() for x in tensors], spec))
    found = _forward_then_backward(backend(_LENGTHS), tensors, spec, compiled)
    for direction, references in zip(("forward", "backward"), expected, strict=False):
        try:
            results = next(found)
        except Exception as error:
            if (limit := kernel_limit(error)) is None:
                raise
            return f"{direction}: {limit}"
        for result, reference in zip(results, references, strict=True):
            relative_error = float((result.float() - reference).abs().max() / reference.abs().max())
            if not relative_error <= _TOLERANCE[spec.dtype]:
                return f"{direction}: a wrong result, off by {relative_error:.2g} of the largest value"
    return None


def seconds_per_pass(
    backend: AttentionFactory, spec: AttentionSpec, device: torch.device, compiled: bool = False
) -> float:
    """The best time of a forward pass, with its backward pass if the model is trained."""
    attention, tensors = backend(_TIMED_LENGTHS), _random_tensors(sum(_TIMED_LENGTHS), spec, device)
    times = []
    for passes in (1, *[_PASSES_PER_ROUND] * _TIMED_ROUNDS):  # The first one may compile.
        started = time.perf_counter()
        # As in training, the host queues a pass while the device runs the last. A kernel can take less time than
        # its launch, so waiting after each pass would mostly compare launches.
        for _ in range(passes):
            list(_forward_then_backward(attention, tensors, spec, compiled))
        torch.get_device_module(device).synchronize(device)
        times.append((time.perf_counter() - started) / passes)
    return min(times[1:])


def _random_tensors(length: int, spec: AttentionSpec, device: torch.device) -> list[Tensor]:
    """q, k, v and the output's gradient. They are stored by token, as a model's are."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.randn(1, length, heads, spec.head_dim, generator=generator, device=device)
        .to(spec.dtype)
        .transpose(1, 2)
        for heads in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads, spec.num_heads)
    ]


def _forward_then_backward(
    attention: PackedAttention, tensors: list[Tensor], spec: AttentionSpec, compiled: bool = False
) -> Iterator[list[Tensor]]:
    """Yields the output and then the gradients, so that the caller can tell which pass failed."""
    q, k, v = (x.detach().requires_grad_(spec.backward) for x in tensors[:3])
    sinks = torch.linspace(-1, 3, spec.num_heads, device=q.device) if spec.has_sinks else None
    attend: Callable[..., Tensor] = _attend
    if compiled:
        attention.prepare(q.device, spec.window)
        allow_recompiles(256)
        attend = _compiled_attend(os.environ.get("TORCH_COMPILE_BACKEND", "inductor"))
    with torch.set_grad_enabled(spec.backward), without_cudnn_attention(), compiling_for_any_length():
        out = attend(attention, q, k, v, spec.window, ScoreOptions(None, spec.soft_cap, sinks))
    yield [out.detach()]
    if spec.backward:
        yield list(torch.autograd.grad(out, (q, k, v), tensors[3]))


def _attend(
    attention: PackedAttention, q: Tensor, k: Tensor, v: Tensor, window: int | None, scores: ScoreOptions
) -> Tensor:
    return attention.attend(q, k, v, 0.0, window, scores)


@functools.cache
def _compiled_attend(backend: str) -> Callable[..., Tensor]:
    return torch.compile(_attend, backend=backend, dynamic=True)


def kernel_limit(error: BaseException) -> str | None:
    """A one-line summary if the error means that a kernel cannot be built or launched here, else None."""
    chain = [error]
    while (
        inner := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__
    ) and inner not in chain:
        chain.append(inner)
    for link in reversed(chain):
        if found := _KERNEL_LIMIT_MESSAGE.search(str(link)):
            return found[0].rpartition("Error: ")[2].rstrip(".")
    return next((first_line(link) for link in chain if isinstance(link, kernel_limit_errors())), None)

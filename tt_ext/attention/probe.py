"""Runs a back end on the real device, forward and backward, and compares it with fp32 SDPA."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.attention.scores import ScoreOptions
from tt_ext.compat.pytorch import kernel_limit_errors
from tt_ext.errors import first_line

# These span several 128-token blocks, end inside them, and include a document of one token.
_LENGTHS = (129, 1, 300, 37)
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}  # fp32 may run as TF32
# Inductor loses the type of errors from its launcher and compile workers, so those are matched by message.
_KERNEL_LIMIT_MESSAGE = re.compile(
    r"out of resource[^\n]*?Hardware limit: ?\d+|No valid triton configs[^\n]*|PTXAS ?error[^\n]*"
    r"|Failed to find C compiler|FlashAttention[^\n]*(support|requires)[^\n]*",
    re.IGNORECASE,
)


def probe(backend: AttentionFactory, spec: AttentionSpec, device: torch.device) -> str | None:
    """Returns why the back end cannot be used, or None if it can. Unrelated errors, such as OOM, propagate."""
    generator = torch.Generator().manual_seed(0)
    *inputs, grad_output = (
        torch.randn(1, count, sum(_LENGTHS), spec.head_dim, generator=generator, device="cpu").to(
            device, spec.dtype
        )
        for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads, spec.num_heads)
    )
    expected = list(
        _forward_then_backward(PackedAttention, [x.float() for x in inputs], grad_output.float(), spec)
    )
    found = _forward_then_backward(backend, inputs, grad_output, spec)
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


def _forward_then_backward(
    backend: AttentionFactory, inputs: list[Tensor], grad_output: Tensor, spec: AttentionSpec
) -> Iterator[list[Tensor]]:
    """Yields the output and then the gradients, so that the caller can tell which pass failed."""
    q, k, v = (x.detach().requires_grad_(spec.backward) for x in inputs)
    sinks = torch.linspace(-1, 3, spec.num_heads, device=q.device) if spec.has_sinks else None
    with torch.set_grad_enabled(spec.backward):
        out = backend(_LENGTHS).attend(q, k, v, 0.0, spec.window, ScoreOptions(None, spec.soft_cap, sinks))
    yield [out.detach()]
    if spec.backward:
        yield list(torch.autograd.grad(out, (q, k, v), grad_output))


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

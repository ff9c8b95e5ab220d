"""Tries a back end on the real device, forward and backward, against fp32 SDPA."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.compat.pytorch import kernel_limit_errors
from tt_ext.errors import first_line

# Over several blocks, with boundaries inside them, a lone token, and a total that is no multiple of 128.
_LENGTHS = (129, 1, 300, 37)
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.01}  # fp32 may run as TF32
# inductor turns some errors into text: those of its launcher, and all from its compile workers.
_LIMIT = re.compile(
    r"out of resource[^\n]*?Hardware limit: ?\d+|No valid triton configs[^\n]*|PTXAS ?error[^\n]*"
    r"|Failed to find C compiler|FlashAttention[^\n]*(support|requires)[^\n]*",
    re.IGNORECASE,
)


def probe(backend: AttentionFactory, heads: AttentionSpec, device: torch.device) -> str | None:
    """Why the back end cannot be used; None if it can. An error that is no kernel's limit goes through."""
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(1, count, sum(_LENGTHS), heads.dim, generator=generator, device="cpu").to(
            device, heads.dtype
        )
        for count in (heads.queries, heads.keys, heads.keys, heads.queries)
    )
    expected = list(_passes(PackedAttention, [x.float() for x in inputs], upstream.float(), heads))
    found = _passes(backend, inputs, upstream, heads)
    for direction, references in zip(("forward", "backward"), expected, strict=False):
        try:
            results = next(found)
        except Exception as error:
            if (limit := kernel_limit(error)) is None:
                raise
            return f"{direction}: {limit}"
        for result, reference in zip(results, references, strict=True):
            gap = float((result.float() - reference).abs().max() / reference.abs().max())
            if not gap <= _TOLERANCE[heads.dtype]:
                return f"{direction}: a wrong result, off by {gap:.2g} of the largest value"
    return None


def _passes(
    backend: AttentionFactory, inputs: list[Tensor], upstream: Tensor, heads: AttentionSpec
) -> Iterator[list[Tensor]]:
    q, k, v = (x.detach().requires_grad_(heads.backward) for x in inputs)
    with torch.set_grad_enabled(heads.backward):
        out = backend(_LENGTHS).attend(q, k, v, 0.0, heads.window)
    yield [out.detach()]
    if heads.backward:
        yield list(torch.autograd.grad(out, (q, k, v), upstream))


def kernel_limit(error: BaseException) -> str | None:
    """The gist, if the error says that a kernel cannot be built or launched here."""
    chain = [error]
    while (
        inner := getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__
    ) and inner not in chain:
        chain.append(inner)
    for link in reversed(chain):
        if found := _LIMIT.search(str(link)):
            return found[0].rpartition("Error: ")[2].rstrip(".")
    return next((first_line(link) for link in chain if isinstance(link, kernel_limit_errors())), None)

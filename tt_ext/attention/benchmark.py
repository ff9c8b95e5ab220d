"""`tt-ext bench attention`: times each back end that runs on this device against torchtune's dense mask."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchtune.modules.attention_utils import create_block_causal_mask

from tt_ext.attention.candidates import SDPA, AttentionSpec, BackendCandidate
from tt_ext.attention.sdpa import repeat_key_heads
from tt_ext.attention.selection import NoUsableBackend, choose
from tt_ext.attention.varlen import FLASH_PACKAGES
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.runtime.console import table
from tt_ext.runtime.device import choose_dtypes, gpu_info, tensor_peak
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import pick_device

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_COLUMNS = ("length", "back end", "forward ms", "with backward ms", "peak MB", "times as fast as dense")


def bench(
    subject: str, lengths: list[int], document: int, heads: list[int], dtype: str | None, repeats: int
) -> None:
    """Building the mask is not timed, because a model builds it once for all of its layers."""
    num_heads, num_kv_heads, head_dim = heads
    if num_heads % num_kv_heads:
        raise UserError(
            f"--heads: {num_heads} query heads cannot share {num_kv_heads} key heads. Give a multiple."
        )
    device = pick_device(None)
    _, compute_dtype, _ = choose_dtypes(dtype, gpu_info(device))
    spec = AttentionSpec(num_heads, num_kv_heads, head_dim, compute_dtype, backward=True)
    backends, rows = _usable_backends(spec, device), []
    for length in lengths:
        documents = _random_document_lengths(length, document)
        variants: dict[str, tuple[_Attend, bool]] = {
            "torchtune's dense-mask SDPA": (_dense(documents, device), True)
        }
        for candidate, backward in backends:
            variants[candidate.name] = (
                partial(candidate.backend(spec.dtype)(documents).attend, dropout=0.0),
                backward,
            )
        sizes = [
            (1, count, length, spec.head_dim)
            for count in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        ]
        inputs = [torch.randn(size, device=device, dtype=spec.dtype) for size in sizes]
        dense_times: list[float] = []
        for name, (attend, backward) in variants.items():
            passes = [partial(_run, attend, inputs, backward=False)]
            if backward:
                passes.append(partial(_run, attend, inputs, backward=True))
            times = [_milliseconds(work, device, repeats) for work in passes]
            dense_times = dense_times or times  # The dense baseline runs first.
            peak = tensor_peak(passes[-1], device) / 1e6
            speedup = dense_times[len(times) - 1] / times[-1]
            with_backward = f"{times[1]:.1f}" if backward else "no backward"
            rows.append(
                (f"{length:,}", name, f"{times[0]:.1f}", with_backward, f"{peak:.0f}", f"{speedup:.1f}")
            )
    gpu = gpu_info(device)
    logger.info(
        f"{gpu.name if gpu else 'CPU'}, {spec.dtype}, {spec.num_heads} heads ({spec.num_kv_heads} for keys) of "
        f"{spec.head_dim}, documents of about {document} tokens, median of {repeats}:\n\n{table(_COLUMNS, rows)}"
    )


def _usable_backends(spec: AttentionSpec, device: torch.device) -> list[tuple[BackendCandidate, bool]]:
    """The back ends that work on this device, each with whether it has a backward pass there."""
    on_gpu, found = device.type == "cuda", []
    installed = [kind for kind, package in FLASH_PACKAGES.items() if package.version()]
    for kind in ("flex", "flex_autotune", "varlen", *installed) if on_gpu else ("flex",):
        settings = AttentionConfig(backend=kind)  # type: ignore[arg-type]
        try:
            choice = choose(dataclasses.replace(spec, backward=on_gpu), device, settings)
            found.append((choice.candidate, on_gpu))
        except NoUsableBackend as error:
            logger.info(f"Left out: {error.failures}.")
    return [*found, (SDPA, True)]


def _random_document_lengths(length: int, typical: int) -> list[int]:
    ends = np.random.RandomState(0).randint(max(1, typical // 2), typical * 3 // 2 + 1, length).cumsum()
    return np.diff([0, *ends[ends < length], length]).tolist()


def _dense(documents: list[int], device: torch.device) -> _Attend:
    mask = create_block_causal_mask([torch.tensor(documents)]).to(device)[:, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = repeat_key_heads(q, k, v)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    return attend


def _run(attend: _Attend, inputs: list[Tensor], backward: bool) -> None:
    with torch.set_grad_enabled(backward):
        out = attend(*(x.detach().requires_grad_(backward) for x in inputs))
    if backward:
        out.backward(torch.ones_like(out))


def _milliseconds(work: Callable[[], None], device: torch.device, repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):  # The first one compiles.
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:])

"""`tt-ext bench attention`: every back end that runs on this device, beside torchtune's dense mask."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchtune.modules.attention_utils import create_block_causal_mask

from tt_ext.attention.choice import choose
from tt_ext.attention.documents import repeat_key_heads
from tt_ext.attention.ladder import SDPA, Heads, Rung
from tt_ext.config.schema import AttentionConfig
from tt_ext.errors import UserError
from tt_ext.runtime.console import say, table
from tt_ext.runtime.machine import card_of
from tt_ext.runtime.peaks import tensor_peak

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_COLUMNS = ("length", "back end", "forward ms", "with backward ms", "peak MB", "times as fast as dense")


def bench_attention(
    heads: Heads, device: torch.device, lengths: Sequence[int], document: int, repeats: int
) -> None:
    """Each mask is built once, outside the timing, as it is once for all layers of a model."""
    rungs, rows = _usable_rungs(heads, device), []
    for length in lengths:
        documents = _documents(length, document)
        contenders: dict[str, tuple[Attend, bool]] = {
            "torchtune's dense-mask SDPA": (_dense(documents, device), True)
        }
        for rung, backward in rungs:
            contenders[rung.name] = (
                partial(rung.backend(heads.dtype)(documents).attend, dropout=0.0),
                backward,
            )
        sizes = [(1, count, length, heads.dim) for count in (heads.queries, heads.keys, heads.keys)]
        inputs = [torch.randn(size, device=device, dtype=heads.dtype) for size in sizes]
        dense: list[float] = []
        for name, (attend, backward) in contenders.items():
            passes = [partial(_run, attend, inputs, both) for both in (False, True)[: 1 + backward]]
            times = [_milliseconds(work, device, repeats) for work in passes]
            dense = dense or times
            peak, ratio = tensor_peak(passes[-1], device) / 1e6, dense[len(times) - 1] / times[-1]
            both = f"{times[1]:.1f}" if backward else "no backward"
            rows.append((f"{length:,}", name, f"{times[0]:.1f}", both, f"{peak:.0f}", f"{ratio:.1f}"))
    card = card_of(device)
    say(
        f"{card.name if card else 'CPU'}, {heads.dtype}, {heads.queries} heads ({heads.keys} for keys) of "
        f"{heads.dim}, documents of about {document} tokens, median of {repeats}:\n\n{table(_COLUMNS, rows)}"
    )


def _usable_rungs(heads: Heads, device: torch.device) -> list[tuple[Rung, bool]]:
    """Each with whether it has a backward pass."""
    on_gpu, found = device.type == "cuda", []
    for kind in ("flex", "flex_autotune", "varlen") if on_gpu else ("flex",):
        try:
            choice = choose(
                dataclasses.replace(heads, backward=on_gpu), device, AttentionConfig(backend=kind)
            )  # type: ignore[arg-type]
            found.append((choice.rung, on_gpu))
        except UserError as error:
            say(f"Left out: {str(error).partition('but ')[2].rpartition('. ')[0]}.")
    return [*found, (SDPA, True)]


def _documents(length: int, typical: int) -> list[int]:
    ends = np.random.RandomState(0).randint(max(1, typical // 2), typical * 3 // 2 + 1, length).cumsum()
    return np.diff([0, *ends[ends < length], length]).tolist()


def _dense(documents: list[int], device: torch.device) -> Attend:
    mask = create_block_causal_mask([torch.tensor(documents)]).to(device)[:, None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = repeat_key_heads(q, k, v)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    return attend


def _run(attend: Attend, inputs: list[Tensor], backward: bool) -> None:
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

"""Variable-length flash attention: torch's own, whose kernels need no compiler, and FlashAttention 3 and 4.

Activating one of those replaces torch's flash kernels for the whole process, SDPA's included. But each model chooses
its own back end, and the guard's safe path must not run a kernel that it suspects. So the name of the implementation
is an argument of a custom operator, which activates it only while it launches its kernel. The name then travels with
a compiled graph, a recomputation and a backward pass, on whichever thread they run.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import (
    activate_flash_attention_impl,
    current_flash_attention_impl,
    restore_flash_attention_impl,
)
from torch.nn.attention.varlen import varlen_attn

from tt_ext.attention.packed import KernelAttention
from tt_ext.attention.sdpa import PLAIN, ScoreOptions, repeat_key_heads
from tt_ext.runtime.versions import installed_version

SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters  # Not in torch 2.11.
_ACTIVATION = threading.Lock()


class VarlenAttention(KernelAttention):
    def prepare(self, device: torch.device, window: int | None) -> None:
        self.bounds = self.bounds.to(device)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        window: int | None = None,
        scores: ScoreOptions = PLAIN,
    ) -> Tensor:
        if dropout or not scores.fits_sdpa:  # varlen_attn has no dropout, soft cap or sinks.
            return self.attend_any_shape(q, k, v, dropout, window, scores)
        if not torch.compiler.is_compiling():
            self.prepare(q.device, window)
        # The projections store their outputs by token, so these are views.
        queries, keys, values = (x.squeeze(0).transpose(0, 1).to(self.dtype).contiguous() for x in (q, k, v))
        return self.kernel(queries, keys, values, window, scores.scale)[None].transpose(1, 2).to(v.dtype)

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
        """q: [s, heads, d]; k and v: [s, heads or kv_heads, d]; returns q's shape."""
        # How many keys are visible to the left and to the right of a query; -1 is unlimited.
        settings: dict[str, Any] = {"window_size": (-1 if window is None else window - 1, 0)}
        if k.shape[1] < q.shape[1] and SUPPORTS_GQA:
            settings["enable_gqa"] = True
        elif k.shape[1] < q.shape[1]:
            k, v = repeat_key_heads(q, k, v)
        cu_seqlens, longest = self.bounds.cu_seqlens, self.bounds.max_seqlen
        return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, longest, longest, scale=scale, **settings)  # type: ignore[return-value]


class _FlashPackage(NamedTuple):
    name: str
    impl: str  # in torch's registry
    distribution: str
    how_to_install: str
    compiler: str | None = None  # the distribution that builds its kernels as it runs

    def version(self) -> str | None:
        """None if it is not installed. It imports nothing, since the installation may be broken."""
        version = installed_version(self.distribution)
        if version is None or self.compiler is None:
            return version
        return f"{version}, {self.compiler} {installed_version(self.compiler) or 'missing'}"


# By the value of `attention.backend`, which is that of transformers' `attn_implementation`.
FLASH_PACKAGES = {
    "flash_attention_3": _FlashPackage(
        "FlashAttention 3", "FA3", "flash_attn_3", "build the folder hopper/ of Dao-AILab/flash-attention"
    ),
    "flash_attention_4": _FlashPackage(
        "FlashAttention 4", "FA4", "flash-attn-4", "pip install --pre flash-attn-4", "nvidia-cutlass-dsl"
    ),
}


class FlashAttention(VarlenAttention):
    def __init__(self, lengths: Sequence[int], dtype: torch.dtype, impl: str) -> None:
        super().__init__(lengths, dtype)
        self.impl = impl

    def kernel(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None) -> Tensor:
        return _forward(q, k, v, self.bounds.cu_seqlens, self.bounds.max_seqlen, window, scale, self.impl)[0]


@functools.cache
def _activate_first_time(impl: str) -> None:
    """torch warns once that a kernel is replaced. Filtering that at every launch would make other warnings repeat."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        activate_flash_attention_impl(impl)


@contextmanager
def _activated(impl: str) -> Iterator[None]:
    """Afterwards, whatever the caller's program had activated is active again."""
    with _ACTIVATION:
        before = current_flash_attention_impl()
        if before == impl:
            yield
            return
        try:
            _activate_first_time(impl)
            activate_flash_attention_impl(impl)
            yield
        finally:
            if before is not None:
                activate_flash_attention_impl(before)
            elif current_flash_attention_impl() is not None:
                restore_flash_attention_impl()


def _settings(window: int | None, scale: float | None) -> dict[str, Any]:
    settings: dict[str, Any] = {"dropout_p": 0.0, "is_causal": window is None, "scale": scale}
    # With no window, pass no sizes. `varlen_attn` passes (-1, 0), which FA4's backward refuses in torch 2.11.
    return settings if window is None else settings | {"window_size_left": window - 1, "window_size_right": 0}


@torch.library.custom_op("tt_ext::flash_attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
    impl: str,
) -> tuple[Tensor, Tensor]:
    """Also returns the logsumexp, [heads, s]."""
    with _activated(impl):
        out, logsumexp, *_ = torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            cu_seqlens,
            cu_seqlens,
            longest,
            longest,
            return_debug_mask=False,
            **_settings(window, scale),
        )
    return out, logsumexp


@torch.library.custom_op("tt_ext::flash_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
    impl: str,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors, no_rng = (grad_output, q, k, v, out, logsumexp, cu_seqlens, cu_seqlens), q.new_empty(0)
    with _activated(impl):
        return torch.ops.aten._flash_attention_backward(
            *tensors, longest, longest, rng_state=no_rng, unused=no_rng, **_settings(window, scale)
        )


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.settings = inputs[4:]


def _input_gradients(ctx: Any, grad_output: Tensor, _grad_logsumexp: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad_output.contiguous(), *ctx.saved_tensors, *ctx.settings), *[None] * 5


_forward.register_fake(
    lambda q, *_: (torch.empty_like(q), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32))
)
_backward.register_fake(lambda _grad, _out, _logsumexp, q, k, v, *_: tuple(map(torch.empty_like, (q, k, v))))
_forward.register_autograd(_input_gradients, setup_context=_save_for_backward)

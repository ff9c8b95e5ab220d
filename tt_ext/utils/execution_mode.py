"""Which optimizations a forward and backward pass uses, and in what precision it computes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tt_ext.compat import onednn

Precision = Literal["stored", "fp16", "fp32"]
"""Compute in the model's own dtype, under fp16 autocast, or in fp32 whatever the weights are."""


@dataclass(frozen=True)
class ExecutionMode:
    compile: bool = False
    fast_attention: bool = True
    fused_loss: bool = True
    precision: Precision = "stored"
    fp8_matmul: bool = False  # in the models that the config's `fp8_matmul` names

    @property
    def needs_checkpointing(self) -> bool:
        """Whether to force activation checkpointing, so that the guard's fallbacks fit in memory."""
        return self.precision == "fp32" or not (self.fast_attention and self.fused_loss)


def safe_mode(mode: ExecutionMode) -> ExecutionMode:
    """The guard's safe path: no compile, SDPA, the reference loss, no fp8, and fp32 in place of fp16."""
    precision = "fp32" if mode.precision == "fp16" else mode.precision
    return ExecutionMode(compile=False, fast_attention=False, fused_loss=False, precision=precision)


def computing_on(mode: ExecutionMode, device: torch.device) -> AbstractContextManager[Any]:
    if mode.precision == "fp16":
        # Cached casts would keep a copy of every weight that FSDP has just freed.
        return torch.autocast(device.type, torch.float16, cache_enabled=False)
    if mode.precision == "fp32":
        return _Fp32Linears()
    if device.type == "cpu" and not mode.compile and onednn.is_usable():
        return onednn.OneDnnLinears()
    return nullcontext()


class _Fp32Linears(TorchFunctionMode):
    """Upcasts each linear layer's weight only while it runs, so no fp32 copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            args = tuple(x.float() if isinstance(x, Tensor) else x for x in args)
        return func(*args, **(kwargs or {}))

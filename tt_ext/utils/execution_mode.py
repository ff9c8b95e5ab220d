"""Which of the fast parts a pass goes through, and in what precision."""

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

    @property
    def needs_checkpointing(self) -> bool:
        """The guard's fallbacks take more memory, and must still fit a run that was sized for the fast parts."""
        return self.precision == "fp32" or not (self.fast_attention and self.fused_loss)


def safe_mode(mode: ExecutionMode) -> ExecutionMode:
    """Eager, plain attention, reference loss; and fp32 in place of fp16."""
    return ExecutionMode(False, False, False, "fp32" if mode.precision == "fp16" else mode.precision)


def computing_on(mode: ExecutionMode, device: torch.device) -> AbstractContextManager[Any]:
    if mode.precision == "fp16":
        # Cached casts would keep a copy of every weight that FSDP has just freed.
        return torch.autocast(device.type, torch.float16, cache_enabled=False)
    if mode.precision == "fp32":
        return _WideProducts()
    return (
        onednn.OneDnnLinears()
        if device.type == "cpu" and not mode.compile and onednn.is_usable()
        else nullcontext()
    )


class _WideProducts(TorchFunctionMode):
    """Widens each weight as it is used, so that a model that fits in half precision still fits."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            args = tuple(x.float() if isinstance(x, Tensor) else x for x in args)
        return func(*args, **(kwargs or {}))

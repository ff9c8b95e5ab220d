"""Which optimizations a forward and backward pass uses, and in what precision it computes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tt_ext.runtime import onednn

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


@contextmanager
def without_tf32() -> Iterator[None]:
    """Full fp32 for a reference. NVIDIA's containers turn TF32 on, and torch does so for cuDNN everywhere."""
    # torch has an older, global setting and a newer one for each library, and raises if they disagree.
    libraries: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    by_library, cudnn_was_enabled = [each.fp32_precision for each in libraries], torch.backends.cudnn.enabled
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # The program has used only the newer one.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = cudnn_was_enabled
        torch.set_float32_matmul_precision(overall)
        for library, precision in zip(libraries, by_library, strict=True):
            library.fp32_precision = precision


class _Fp32Linears(TorchFunctionMode):
    """Upcasts each linear layer's weight only while it runs, so no fp32 copy of the model is needed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            args = tuple(x.float() if isinstance(x, Tensor) else x for x in args)
        return func(*args, **(kwargs or {}))

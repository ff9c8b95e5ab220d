"""fp32 linear layers on the CPU through oneDNN, which torch ships but does not use for them.

torch's default, MKL, leaves AVX-512 unused on AMD's processors, and so takes twice as long there.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MIN_MULTIPLICATIONS = 2**21  # Below this, the call's overhead outweighs the gain.


def is_usable() -> bool:
    return is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def is_available() -> bool:
    """With AVX2 alone it gains only on a very wide layer for few tokens, such as the head in a decode step."""
    has_avx = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


class OneDnnLinears(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs and _is_faster_with_onednn(*args[:2]):
            return _Linear.apply(args[0], args[1], args[2] if len(args) > 2 else None)
        return func(*args, **(kwargs or {}))


def _is_faster_with_onednn(x: Tensor, weight: Tensor) -> bool:
    is_plain = all(type(t) in (Tensor, nn.Parameter) and t.dtype == torch.float32 for t in (x, weight))
    return is_plain and x.numel() * len(weight) >= _MIN_MULTIPLICATIONS


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Any other layout would make oneDNN use its slow reference kernel.
    dense = weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), dense, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_grad_x, needs_grad_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_grad_weight else None, weight if needs_grad_x else None)
        return _linear(x, weight, bias).detach()  # Not a view, so that it may be changed in place.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        grad_2d, grad_weight = grad_output.flatten(0, -2), None
        if x is not None:
            # The first operand is copied to transpose it. Putting `x` there also copies the result, so it pays
            # only for a narrow input, such as that of LoRA's second matrix.
            x = x.flatten(0, -2)
            is_narrow = x.shape[1] < grad_2d.shape[1] and 4 * x.shape[1] <= len(x)
            grad_weight = _linear(x.T, grad_2d.T).T.contiguous() if is_narrow else _linear(grad_2d.T, x.T)
        grad_x = None if weight is None else _linear(grad_output, weight.T)
        return grad_x, grad_weight, grad_2d.sum(0) if ctx.needs_input_grad[2] else None

"""`fp8_matmul`: the frozen linear layers of a decoder multiply in fp8, with row-wise scales.

Each token's activations and each output's weights are rounded to e4m3, with one scale for each. The original
weights stay: the backward pass uses them, and so does the guard's safe path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchao.float8.inference import addmm_float8_unwrapped_inference
from torchtune.modules import peft

from tt_ext.errors import UserError
from tt_ext.models.lora import is_adapter
from tt_ext.models.quantize import QuantizableLinear, is_linear, is_transposed, must_stay_exact, quantizer_of
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.torchtune_internals import to_float8

_ALIGNMENT = 16  # The kernel needs both dimensions of a weight to be multiples of this.


def check_fp8_matmul(fp8_matmul: str | None, dtype: str | None, gpu: GpuInfo | None) -> None:
    if fp8_matmul is None or gpu is None:
        return
    if gpu.capability < (8, 9):
        raise UserError(
            f"fp8_matmul is {fp8_matmul}, but {gpu.name} cannot multiply in fp8: that needs capability 8.9 "
            "or later (L40S, RTX 4090, H100). Set fp8_matmul=null."
        )
    if dtype not in (None, "bf16"):
        raise UserError(
            f"fp8_matmul gives results in bf16, but dtype is {dtype}. Set dtype=bf16 or fp8_matmul=null."
        )


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes in the matrix's shape, and an fp32 scale for each row: [rows, 1]."""
    return to_float8(matrix.float().contiguous())


def scaled_matmul(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """x @ weight.T for the results of `quantize_rows`, by the GPU's kernel."""
    return addmm_float8_unwrapped_inference(
        x, x_scales, weight.T, weight_scales.view(1, -1), torch.bfloat16, use_fast_accum=True
    )


def emulated_matmul(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """What `scaled_matmul` computes, on any device."""
    return F.linear(x.float() * x_scales, weight.float() * weight_scales)


@dataclass
class _Switch:
    is_on: bool = False


class Fp8Weight(nn.Module):
    """The `fp8` attribute of a linear layer. Without a kept copy, it quantizes the weight on each call."""

    codes: Tensor | None
    scales: Tensor | None

    def __init__(self, switch: _Switch, numel: int) -> None:
        super().__init__()
        self.switch, self.numel = switch, numel
        self.register_buffer("codes", None, persistent=False)
        self.register_buffer("scales", None, persistent=False)

    def linear(
        self, x: Tensor, stored: Tensor, bias: Tensor | None, dense: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`dense` turns the layer's `stored` weight into an [out_features, in_features] matrix."""
        inputs = x, stored, self.codes, self.scales, dense
        if not (torch.is_grad_enabled() and x.requires_grad):
            out = _fp8_linear(*inputs)
        elif torch.compiler.is_compiling() and self.codes is None:
            # Otherwise the compiler may save a dequantized weight for the backward pass.
            out = checkpoint(_Fp8Linear.apply, *inputs, use_reentrant=False)
        else:
            out = _Fp8Linear.apply(*inputs)
        return out if bias is None else out + bias.to(out.dtype)


def _fp8_linear(
    x: Tensor, stored: Tensor, codes: Tensor | None, scales: Tensor | None, dense: Callable[[Tensor], Tensor]
) -> Tensor:
    if x.numel() == 0:  # An expert that got no token.
        return F.linear(x, dense(stored).to(x.dtype))
    if codes is None or scales is None:
        codes, scales = quantize_rows(dense(stored))
    matmul = scaled_matmul if x.is_cuda else emulated_matmul
    out = matmul(*quantize_rows(x.reshape(-1, x.shape[-1])), codes, scales)
    return out.to(x.dtype).view(*x.shape[:-1], -1)


class _Fp8Linear(torch.autograd.Function):
    """The gradient is that of the original layer. Only the forward pass is measured at start, so only it is fp8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        stored: Tensor,
        codes: Tensor | None,
        scales: Tensor | None,
        dense: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(stored)
        ctx.dense = dense
        # Not a view, so that the model may change it in place.
        return _fp8_linear(x, stored, codes, scales, dense).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = ctx.dense(*ctx.saved_tensors)
        return grad_output @ weight.to(grad_output.dtype), None, None, None, None


class Fp8Layers:
    """The layers of one model that multiply in fp8, whenever the execution mode says so."""

    def __init__(self) -> None:
        self._switch = _Switch()
        self._awaiting_copy: list[Any] = []

    def convert(self, blocks: Sequence[nn.Module], sharding: Sharding | None) -> None:
        for module, shape in _frozen_linears(blocks):
            module.fp8 = Fp8Weight(self._switch, shape[0] * shape[1])
            if not isinstance(module, QuantizableLinear):
                module.original_forward = module.forward
                module.forward = MethodType(_forward, module)
            # A whole copy on each rank would undo the saving of sharded or quantized weights.
            if (sharding is None or sharding.replicates_frozen) and quantizer_of(module, "weight") is None:
                self._awaiting_copy.append(module)

    @contextmanager
    def following(self, mode: ExecutionMode) -> Iterator[None]:
        """Around a block's forward pass, outside its compiled graph. The first use makes the kept copies."""
        while mode.fp8_matmul and self._awaiting_copy:
            module = self._awaiting_copy.pop()
            weight = module.weight.detach()
            module.fp8.codes, module.fp8.scales = quantize_rows(weight.T if is_transposed(module) else weight)
        self._switch.is_on = mode.fp8_matmul
        try:
            yield
        finally:
            self._switch.is_on = False


def fp8_weight_count(blocks: Sequence[nn.Module]) -> int:
    return sum(m.numel for block in blocks for m in block.modules() if isinstance(m, Fp8Weight))


def _frozen_linears(blocks: Sequence[nn.Module]) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """The layers that the kernel can run, each with the shape of its weight."""
    for block in blocks:
        module: Any
        for name, module in list(block.named_modules()):
            is_stock_lora = type(module) is peft.LoRALinear and type(module.weight) is nn.Parameter
            if not (isinstance(module, QuantizableLinear) or is_linear(module) or is_stock_lora):
                continue
            is_frozen_base = not module.weight.requires_grad and not is_adapter(f".{name}.weight")
            if not is_frozen_base or must_stay_exact(name) or hasattr(module, "fp8"):
                continue
            quantizer = quantizer_of(module, "weight")
            shape = tuple(module.weight.shape) if quantizer is None else quantizer.shape
            if not any(size % _ALIGNMENT for size in shape):
                yield module, shape


def _forward(self: Any, x: Tensor) -> Tensor:
    """For the linear layers of torch, transformers and torchtune. Ours look for their `fp8` themselves."""
    if not self.fp8.switch.is_on:
        return self.original_forward(x)
    out = self.fp8.linear(x, self.weight, self.bias, torch.t if is_transposed(self) else _unchanged)
    if isinstance(self, peft.LoRALinear) and not self.disabled:
        return out + self.alpha / self.rank * self.lora_b(self.lora_a(self.dropout(x)))
    return out


def _unchanged(weight: Tensor) -> Tensor:
    return weight

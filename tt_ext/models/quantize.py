"""Frozen weights stored in 4 or 8 bits. Each layer is dequantized when it runs, and again in the backward pass.

The codes and scales are those that torchao gives on the CPU, whichever device computes them. Its tensor subclasses
are not used, because they restrict a layer's shape and how it shards. Here each row of a weight is packed, with its
own scales, into one row of a plain parameter. FSDP2 shards that like any other parameter, and each rank quantizes
only its own shard.
"""

import functools
import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchao.dtypes.nf4tensor import to_nf4
from torchao.quantization import quantize_affine

from tt_ext.errors import UserError
from tt_ext.runtime import sharding
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.torchtune_internals import quantize_to_float8

Scheme = Literal["nf4", "int8", "fp8"]

_BLOCK_SIZE = {"nf4": 64, "int8": 128, "fp8": 128}  # weights that share a scale
_BITS = {"nf4": 4, "int8": 8, "fp8": 8}
# A router is tiny, and an error in it sends a token to other experts, so it is never quantized.
_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
# Small layers whose weight the model reads directly, without calling them: in Mamba, Gemma 3n and sparse attention.
_READ_DIRECTLY = {"dt_proj", "altup", "indexer"}


class Quantizer(nn.Module):
    """Packs and unpacks one parameter, in blocks along its last dimension."""

    level_bits: Tensor

    def __init__(self, parameter: Tensor, scheme: Scheme) -> None:
        super().__init__()
        self.scheme, self.shape, self.compute_dtype = scheme, tuple(parameter.shape), parameter.dtype
        self.num_blocks = math.ceil(self.shape[-1] / _BLOCK_SIZE[scheme])
        self.code_bytes = self.num_blocks * _BLOCK_SIZE[scheme] * _BITS[scheme] // 8
        self.packed_shape = (*self.shape[:-1], self.code_bytes // 4 + self.num_blocks)
        # Stored as integers, so that casting the model cannot round them.
        self.register_buffer("level_bits", _nf4_levels().view(torch.int32), persistent=False)

    def pack(self, values: Tensor) -> Tensor:
        """Quantizes fp32 rows of the parameter, on their device. Each row is packed alone."""
        size, rows = _BLOCK_SIZE[self.scheme], values.flatten(0, -2)
        blocks = F.pad(rows, (0, self.num_blocks * size - self.shape[-1])).reshape(-1, size)
        parts = _QUANTIZERS[self.scheme](blocks, blocks.abs().amax(1, keepdim=True))
        as_bytes = [part.reshape(len(rows), -1).view(torch.uint8) for part in parts]
        return torch.cat(as_bytes, dim=1).view(torch.float32).unflatten(0, values.shape[:-1])

    def unpack(self, packed: Tensor) -> Tensor:
        stored = packed.flatten(0, -2).view(torch.uint8)
        codes, scales = stored[:, : self.code_bytes], stored[:, self.code_bytes :].view(torch.float32)
        dtype = self.compute_dtype
        if self.scheme == "nf4":
            levels = self.level_bits.view(torch.float32).to(packed.device, dtype)
            # Each byte holds two codes, so it indexes a table of all 256 pairs of levels.
            values = F.embedding(codes.int(), torch.cartesian_prod(levels, levels))
        else:
            values = codes.view(torch.int8 if self.scheme == "int8" else torch.float8_e4m3fn).to(dtype)
        values = values.reshape(len(stored), self.num_blocks, -1).mul_(scales[..., None])
        return values.flatten(1)[:, : self.shape[-1]].unflatten(0, packed.shape[:-1])


def is_linear(module: nn.Module) -> bool:
    """Other subclasses of nn.Linear may compute anything, so they do not count."""
    return type(module) is nn.Linear or type(module).__name__ in ("Conv1D", "FalconLinear")


def must_stay_exact(module_name: str) -> bool:
    return bool((_ROUTER_NAMES | _READ_DIRECTLY) & set(module_name.split(".")))


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer that stores its weight as [in_features, out_features]."""
    return type(module).__name__ == "Conv1D" or getattr(module, "fan_in_fan_out", False)


class QuantizableLinear(nn.Module):
    """What the quantized layer and the LoRA layer share: a `weight` that may be packed, transposed, or both."""

    weight: Tensor
    bias: Tensor | None
    fan_in_fan_out: bool  # PEFT's word for Conv1D's layout

    def dense_weight(self, stored: Tensor) -> Tensor:
        """`stored` is `self.weight`, or a gathered copy of it. Returns [out_features, in_features]."""
        quantizer = quantizer_of(self, "weight")
        weight = stored if quantizer is None else quantizer.unpack(stored)
        return weight.T if self.fan_in_fan_out else weight

    def base_linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        fp8 = getattr(self, "fp8", None)  # See models/fp8.py.
        if fp8 is not None and fp8.switch.is_on:
            return fp8.linear(x, self.weight, bias, self.dense_weight)
        if quantizer_of(self, "weight") is None or not (torch.is_grad_enabled() and x.requires_grad):
            return self._linear(x, self.weight, bias)
        if torch.compiler.is_compiling():
            # The compiler would merge an autograd function's two dequantizations, and save the result.
            return checkpoint(self._linear, x, self.weight, bias, use_reentrant=False)
        return _DequantizingLinear.apply(x, self.weight, bias, self.dense_weight)

    def _linear(self, x: Tensor, stored: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.dense_weight(stored), bias)


class QuantizedLinear(QuantizableLinear):
    def __init__(self, plain: Any, scheme: Scheme) -> None:
        super().__init__()
        self.weight, self.bias, self.fan_in_fan_out = plain.weight, plain.bias, is_transposed(plain)
        _quantize_parameters(self, ["weight"], scheme)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_linear(x, self.bias)


class _DequantizingLinear(torch.autograd.Function):
    """A frozen linear layer that saves only its packed weight for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, dequantize: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.dequantize = dequantize
        return F.linear(x, dequantize(packed), bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight = ctx.dequantize(*ctx.saved_tensors)
        return grad_output @ weight.to(grad_output.dtype), None, None, None


def quantize_blocks(blocks: Iterable[nn.Module], scheme: Scheme) -> None:
    """Replaces the frozen weights of linear layers (with or without LoRA) and of fused experts by packed ones.

    Call it on the meta device, after freezing. Every parameter keeps its name; `quantizer_of` gives its packer.
    """
    for block in blocks:
        for name, module in list(block.named_modules()):
            frozen = {key: p for key, p in module.named_parameters(recurse=False) if not p.requires_grad}
            if not frozen or hasattr(module, "quantizers") or {"lora_a", "lora_b"} & set(name.split(".")):
                continue
            if isinstance(module, QuantizableLinear):
                _quantize_parameters(module, ["weight"], scheme)
            elif is_linear(module) and not must_stay_exact(name):
                block.set_submodule(name, QuantizedLinear(module, scheme))
            elif "Experts" in type(module).__name__ and (
                fused := [k for k, p in frozen.items() if p.dim() == 3]
            ):
                _quantize_parameters(module, fused, scheme)
                module.forward = functools.partial(_run_experts, module, module.forward)


def quantizer_of(root: nn.Module, parameter_name: str) -> Quantizer | None:
    """None if that parameter is not quantized."""
    *path, name = parameter_name.split(".")
    quantizers = getattr(root.get_submodule(".".join(path)) if path else root, "quantizers", None)
    return quantizers[name] if quantizers is not None and name in quantizers else None


def full_parameter(root: nn.Module, name: str) -> Tensor:
    """Gathered and dequantized, in the checkpoint's layout. This is a collective: every rank must call it."""
    stored, quantizer = sharding.whole(root.get_parameter(name)), quantizer_of(root, name)
    return stored if quantizer is None else quantizer.unpack(stored)


def _quantize_parameters(module: nn.Module, names: list[str], scheme: Scheme) -> None:
    quantizers = {name: Quantizer(module.get_parameter(name), scheme) for name in names}
    module.quantizers = nn.ModuleDict(quantizers)
    for name, quantizer in quantizers.items():
        # The packed bytes are labelled float32. FSDP2 in torch 2.11 takes no integer parameter, and on CUDA
        # its all-gather rewrites every bf16 or fp16 word that looks like a NaN (pytorch#159333). For the same
        # reason they must never be cast, neither by `to` nor by a MixedPrecisionPolicy.
        packed = torch.empty(quantizer.packed_shape, dtype=torch.float32, device="meta")
        setattr(module, name, nn.Parameter(packed, requires_grad=False))


def _run_experts(module: Any, forward: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a transformers experts module on dequantized copies of its fused weights."""

    def run(hidden: Tensor, *args: Any) -> Any:
        # A torch function mode is not active when a checkpoint is recomputed, so it must not be active now.
        # The weights take the input's dtype instead, which serves the guard's fp32 mode.
        with nullcontext() if torch.compiler.is_compiling() else torch._C.DisableTorchFunction():
            # An instance attribute hides the parameter of the same name, and FSDP2 never sees it.
            for name, quantizer in module.quantizers.items():
                vars(module)[name] = quantizer.unpack(getattr(module, name)).to(hidden.dtype).contiguous()
            try:
                return forward(hidden, *args, **kwargs)
            finally:
                for name in module.quantizers:
                    del vars(module)[name]

    if torch.is_grad_enabled():
        return checkpoint(run, hidden, *args, use_reentrant=False)
    return run(hidden, *args)


def check_gpu(scheme: Scheme | None, gpu: GpuInfo | None, key: str = "teacher_model") -> None:
    if scheme == "fp8" and gpu is not None and gpu.capability < (8, 9):
        raise UserError(
            f"{key}.quantize is fp8, which {gpu.name} does not have: it needs "
            "capability 8.9 or later (L40S, RTX 4090, H100). Use int8, which is as small."
        )


def _nf4_levels() -> Tensor:
    with torch.device("cpu"):
        return to_nf4(torch.arange(4.0), 2, 2).nf4.float()


@functools.cache
def _nf4_boundaries(device: torch.device) -> Tensor:
    """Between each two levels, the largest fp32 value that is no farther from the lower one."""
    levels = _nf4_levels().double()
    midpoints = (levels[:-1] + levels[1:]) / 2
    nearest = midpoints.float()
    return torch.where(nearest > midpoints, nearest.nextafter(nearest - 1), nearest).to(device)


def _divided(values: Tensor, divisor: float) -> Tensor:
    """Given a number, CUDA would multiply by its reciprocal, and differ from the CPU in the last bit."""
    return values / torch.full_like(values, divisor)


# Each takes fp32 blocks [n, size] and their largest magnitudes [n, 1]. It returns codes, and fp32 scales [n, 1].


def _nf4(blocks: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    # torchao measures the distance to all 16 levels, which moves 16 times the memory for the same codes.
    scaled = (blocks / largest).nan_to_num_(-1.0)  # A block of zeros gets code 0.
    codes = torch.bucketize(scaled, _nf4_boundaries(blocks.device), out_int32=True).to(torch.uint8)
    return codes[:, ::2] << 4 | codes[:, 1::2], largest


def _int8(blocks: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scales = _divided(largest, 127).clamp(min=torch.finfo(torch.float32).eps)
    zeros = torch.zeros_like(scales, dtype=torch.int32)
    return quantize_affine(blocks, (1, blocks.shape[1]), scales, zeros, torch.int8, -127, 127), scales


def _fp8(blocks: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scales = _divided(largest.clamp(min=1e-12), torch.finfo(torch.float8_e4m3fn).max)
    return quantize_to_float8(blocks, scales), scales


_QUANTIZERS = {"nf4": _nf4, "int8": _int8, "fp8": _fp8}

"""Frozen linear layers stored in 4 or 8 bits, and widened one at a time as they are used.

torchao picks the codes. Its tensor subclasses are not used, because they restrict a layer's shape and how it
shards. Here each row of a weight is packed with its own scales into one row of a plain parameter, so FSDP2
splits it like any other, and a rank quantizes only its own rows.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.dtypes.nf4tensor import NF4Tensor, to_nf4
from torchao.quantization import MappingType, choose_qparams_affine, quantize_affine

from tt_ext.compat.ao import to_float8
from tt_ext.errors import UserError
from tt_ext.utils.device import GpuInfo

Scheme = Literal["nf4", "int8", "fp8"]

_BLOCK = {"nf4": 64, "int8": 128, "fp8": 128}  # weights that share a scale
_BITS = {"nf4": 4, "int8": 8, "fp8": 8}


class QuantizedLinear(nn.Module):
    level_bits: Tensor

    def __init__(self, plain: nn.Linear, scheme: Scheme, levels: Tensor) -> None:
        super().__init__()
        self.scheme, self.inputs, self.bias = scheme, plain.in_features, plain.bias
        self.blocks = math.ceil(self.inputs / _BLOCK[scheme])
        self.code_bytes = self.blocks * _BLOCK[scheme] * _BITS[scheme] // 8
        self.compute_dtype = plain.weight.dtype
        # The packed bytes are labelled float32. FSDP2 in torch 2.11 takes no integer parameter, and on CUDA
        # its all-gather rewrites every bf16 or fp16 word that looks like a NaN (pytorch#159333). For the same
        # reason, a quantized model must never be cast, nor sharded with a MixedPrecisionPolicy.
        columns = self.code_bytes // 4 + self.blocks
        self.weight = nn.Parameter(
            torch.empty(plain.out_features, columns, dtype=torch.float32, device="meta"), False
        )
        self.register_buffer("level_bits", levels.view(torch.int32), persistent=False)

    def pack(self, rows: Tensor) -> Tensor:
        """fp32 [n, inputs] to n rows of `weight`."""
        if len(rows) == 0:
            return rows.new_empty(0, self.weight.shape[1], dtype=self.weight.dtype)
        size = _BLOCK[self.scheme]
        blocks = F.pad(rows, (0, self.blocks * size - self.inputs)).reshape(-1, size)
        parts = _QUANTIZERS[self.scheme](blocks, self.level_bits.view(torch.float32).to(rows.device))
        as_bytes = [part.reshape(len(rows), -1).view(torch.uint8) for part in parts]
        return torch.cat(as_bytes, dim=1).view(self.weight.dtype)

    def unpack(self) -> Tensor:
        stored = self.weight.view(torch.uint8)
        codes, scales = stored[:, : self.code_bytes], stored[:, self.code_bytes :].view(torch.float32)
        dtype = self.compute_dtype
        if self.scheme == "nf4":
            levels = self.level_bits.view(torch.float32).to(dtype)
            # One look-up a byte, in a table of all 256 pairs of levels.
            values = F.embedding(codes.int(), torch.cartesian_prod(levels, levels))
        else:
            values = codes.view(torch.int8 if self.scheme == "int8" else torch.float8_e4m3fn).to(dtype)
        return (
            values.reshape(len(stored), self.blocks, -1).mul_(scales[..., None]).flatten(1)[:, : self.inputs]
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.unpack(), self.bias)


def quantize_layers(decoder: nn.Module, scheme: Scheme) -> None:
    """On the meta device. The embeddings, the norms and the head stay as they are."""
    with torch.device("cpu"):
        levels = to_nf4(torch.arange(4.0), 2, 2).nf4.float()
    for parent in list(decoder.get_submodule("layers").modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, QuantizedLinear(child, scheme, levels))


def check_gpu(scheme: Scheme | None, gpu: GpuInfo | None) -> None:
    if scheme == "fp8" and gpu is not None and gpu.capability < (8, 9):
        raise UserError(
            f"teacher_model.quantize is fp8, which {gpu.name} does not have: it needs "
            "capability 8.9 or later (L40S, RTX 4090, H100). Use int8, which is as small."
        )


# Each takes fp32 blocks [n, size], and returns their codes and one fp32 scale for each.


def _nf4(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    return NF4Tensor.convert_to_norm_float_weight(blocks, *blocks.shape, levels), blocks.abs().amax(1)


def _int8(blocks: Tensor, _levels: Tensor) -> tuple[Tensor, Tensor]:
    shape = (1, blocks.shape[1])
    scales, zeros = choose_qparams_affine(blocks, MappingType.SYMMETRIC, shape, torch.int8, -127, 127)
    return quantize_affine(blocks, shape, scales, zeros, torch.int8, -127, 127), scales


def _fp8(blocks: Tensor, _levels: Tensor) -> tuple[Tensor, Tensor]:
    return to_float8(blocks)


_QUANTIZERS = {"nf4": _nf4, "int8": _int8, "fp8": _fp8}

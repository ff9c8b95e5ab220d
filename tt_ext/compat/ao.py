"""Private names of torchao 0.15."""

from torch import Tensor
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8


def to_float8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes to e4m3 with one scale for each block. The lower bound avoids dividing an all-zero block by 0."""
    scales = _choose_scale_float8(blocks, [1, blocks.shape[1]], hp_value_lb=1e-12)
    return quantize_to_float8(blocks, scales), scales


def quantize_to_float8(blocks: Tensor, scales: Tensor) -> Tensor:
    return _quantize_affine_float8(blocks, scales)

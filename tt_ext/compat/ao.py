"""Private names of torchao 0.15."""

from torch import Tensor
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8


def to_float8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and a scale for each row. The floor keeps a row of zeros from dividing by zero."""
    scales = _choose_scale_float8(blocks, [1, blocks.shape[1]], hp_value_lb=1e-12)
    return _quantize_affine_float8(blocks, scales), scales

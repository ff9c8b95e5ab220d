"""Plain copies of LoRA and quantized layers for sampling, so that each layer costs one matrix product a token.

The model's own tensors are only read. Subtracting an adapter again would not restore them bit for bit.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tt_ext.models.lora import merged_parameter
from tt_ext.models.quantize import QuantizableLinear, full_parameter, is_transposed, quantizer_of
from tt_ext.models.rounding import round_stochastically


def mergeable_layers(root: nn.Module) -> list[nn.Module]:
    """Not a layer whose `forward` is replaced already, such as the head of a transformers model."""
    return [
        module
        for module in root.modules()
        if (hasattr(module, "lora_a") or isinstance(module, QuantizableLinear))
        and "forward" not in vars(module)
        and not getattr(module, "disabled", False)
    ]


def merged_bytes(layers: Sequence[Any], dtype: torch.dtype) -> int:
    shapes = [(quantizer_of(layer, "weight") or layer.weight).shape for layer in layers]
    return sum(map(math.prod, shapes)) * dtype.itemsize


@contextmanager
def running_merged(layers: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """The layers must be gathered, and in evaluation mode."""
    try:
        for number, layer in enumerate(layers):
            layer.forward = partial(_linear, *_merged_copy(layer, dtype, str(number)))
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


def _merged_copy(layer: nn.Module, dtype: torch.dtype, name: str) -> tuple[Tensor, Tensor | None]:
    weight, bias = full_parameter(layer, "weight"), getattr(layer, "bias", None)
    if hasattr(layer, "lora_a"):
        weight = round_stochastically(merged_parameter(layer, "weight", weight), dtype, name)
        bias = None if bias is None else merged_parameter(layer, "bias", bias)
    weight = weight.T if is_transposed(layer) else weight
    return weight.to(dtype).contiguous(), None if bias is None else bias.to(dtype)

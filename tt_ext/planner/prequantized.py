"""The memory of a teacher whose checkpoint is quantized already, from its config.json alone.

The planner builds the plain model, and then gives each quantized weight the size that it has once loaded. It needs
none of the quantizer's libraries, which may not install on a machine without a GPU.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils import is_kernels_available

from tt_ext.models.hf import prequantized
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import is_linear
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.device import GpuInfo
from tt_ext.runtime.fake_run import Meter

Settings = dict[str, Any]  # the `quantization_config` of config.json

# These have kernels for their codes. Given many tokens, the others may dequantize a whole weight first.
_MULTIPLY_QUANTIZED = (*prequantized.FP8_METHODS, "mxfp4")


def without_library_checks() -> AbstractContextManager[Any]:
    return mock.patch.object(prequantized, "check_libraries", lambda *_: None)


def shrink_if_prequantized(model: CausalLM, gpu: GpuInfo | None, meter: Meter) -> None:
    """For a model that is allocated at full size."""
    if not (settings := model.backbone.quantization):
        return
    method = prequantized.method_of(settings)
    if _is_dequantized(method, settings, gpu):
        return
    weights = _quantized_weights(model, method, settings)
    plain = [module.get_parameter(name) for module, name in weights]
    known = [size for weight in plain if (size := _stored_bytes(method, settings, weight.shape)) is not None]
    for (module, name), weight, size in zip(
        weights, plain, known or _sizes_from_files(model, plain), strict=True
    ):
        # The layer still runs on a tensor of the plain shape, all of which is one value.
        setattr(module, name, nn.Parameter(weight.new_empty(()).expand(weight.shape), requires_grad=False))
        module.register_buffer(f"stored_{name}", torch.empty(math.ceil(size), dtype=torch.uint8))
        if is_linear(module):
            copy_bytes = 0 if method in _MULTIPLY_QUANTIZED else weight.nbytes
            module.register_forward_hook(partial(_hold_temporaries, meter, copy_bytes))


def _hold_temporaries(meter: Meter, copy_bytes: int, _layer: nn.Module, args: Any, output: Tensor) -> None:
    """Beside any dequantized copy, a kernel may quantize its input, and accumulate its output in 32 bits."""
    meter.hold_briefly(copy_bytes + args[0].numel() + 4 * output.numel())


def _is_dequantized(method: str, settings: Settings, gpu: GpuInfo | None) -> bool:
    """As transformers' quantizers decide when they load it."""
    if method == "compressed-tensors" or settings.get("dequantize"):
        return True
    if method in prequantized.FP8_METHODS:
        return gpu is None or gpu.capability < (8, 9)
    return method == "mxfp4" and (not is_kernels_available() or (gpu is not None and gpu.capability < (7, 5)))


def _quantized_weights(model: CausalLM, method: str, settings: Settings) -> list[tuple[nn.Module, str]]:
    """Each as its module and its name there. The embeddings and the head stay as they are."""
    skipped = settings.get("modules_to_not_convert") or settings.get("llm_int8_skip_modules") or []
    in_blocks = {module for block in model.blocks() for module in block.modules()}
    weights = []
    for name, module in model.module.named_modules():
        if module not in in_blocks or not should_convert_module(name, skipped):
            continue
        if is_linear(module) and method != "mxfp4":
            weights.append((module, "weight"))
        elif "Experts" in type(module).__name__ and method != "bitsandbytes":
            weights += [(module, key) for key, p in module.named_parameters(recurse=False) if p.dim() == 3]
    return weights


def _stored_bytes(method: str, settings: Settings, shape: torch.Size) -> float | None:
    """Of a weight's codes and scales. None for a format that is not known here."""
    count, (rows, columns) = shape.numel(), shape[-2:]
    if method == "fp8":
        height, width = settings.get("weight_block_size", (128, 128)) or (rows, columns)
        return count + 4 * shape[:-2].numel() * math.ceil(rows / height) * math.ceil(columns / width)
    if method in ("mxfp8", "mxfp4"):  # 32 codes share a scale of one byte.
        return count * ((1 if method == "mxfp8" else 1 / 2) + 1 / 32)
    if method == "bitsandbytes" and settings.get("load_in_8bit"):
        return count + 4 * rows
    if method == "bitsandbytes":
        # 64 codes share a scale, and double quantization stores those in blocks of 256.
        return count * (1 / 2 + (1 + 4 / 256 if settings.get("bnb_4bit_use_double_quant") else 4) / 64)
    if method in ("gptq", "awq"):
        # A group has a scale and a zero point, and GPTQ stores each column's group.
        code, group = settings.get("bits", 4) / 8, settings.get("group_size", 128)
        return count * (code + (2 + code) / (group if group > 0 else columns) + 4 / rows)
    return None


def _sizes_from_files(model: CausalLM, weights: list[nn.Parameter]) -> list[float]:
    """The weights share what the other tensors leave of the files' size. With no files they count in full."""
    full, share = sum(weight.nbytes for weight in weights), 1.0
    if full and isinstance(model.weights, HFWeights) and model.weights.is_downloaded:
        others = sum(parameter.nbytes for parameter in model.module.parameters()) - full
        share = min(1.0, max(0, sum(file.stat().st_size for file in model.weights.files) - others) / full)
    return [share * weight.nbytes for weight in weights]

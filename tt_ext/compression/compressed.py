"""w4a16 and nvfp4 as a compressed-tensors checkpoint, which vLLM and transformers load."""

import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from tt_ext.compression.formats import NVFP4, Format, Quantized
from tt_ext.compression.schemes import StoredTensors
from tt_ext.models.backbone import NamedTensors


class CompressedCheckpoint:
    """The library's compressors would round the weights again, so the trained codes go straight to its packers."""

    def __init__(self, layers: Format) -> None:
        self.layers = layers
        self._quantized: list[str] = []
        self._plain = ["lm_head"]  # A tied head is a linear layer with no tensor of its own.

    def tensors(self, stored: StoredTensors) -> NamedTensors:
        for name, tensor in stored:
            module = name.removesuffix(".weight")
            if isinstance(tensor, Quantized):
                self._quantized.append(module)
                yield from ((f"{name}_{part}", values) for part, values in _packed(tensor).items())
            else:
                self._plain += [module] * (module != name and tensor.dim() == 2)
                yield name, tensor

    def add_config(self, folder: Path) -> None:
        """Call it when `tensors` has ended, and config.json is written."""
        # Imported here, since that takes seconds.
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

        is_fp4 = isinstance(self.layers, NVFP4)
        scheme = preset_name_to_scheme("NVFP4A16" if is_fp4 else "W4A16", ["Linear"])
        scheme.weights.group_size = self.layers.block_size
        scheme.format = "nvfp4-pack-quantized" if is_fp4 else "pack-quantized"
        config = QuantizationConfig(
            config_groups={"group_0": scheme},
            format=scheme.format,
            quantization_status="compressed",
            ignore=_patterns(self._plain, self._quantized),
        )
        ModelCompressor(quantization_config=config).update_config(str(folder))


def _packed(matrix: Quantized) -> dict[str, Tensor]:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    if matrix.global_scale is None:
        packed, shape = pack_to_int32(matrix.codes, 4), torch.tensor(matrix.codes.shape)
        return {"packed": packed, "scale": matrix.scales, "shape": shape}
    # A copy, since several layers share this scale and safetensors refuses shared memory.
    packed, global_scale = pack_fp4_to_uint8(matrix.codes), matrix.global_scale.clone()
    return {"packed": packed, "scale": matrix.scales, "global_scale": global_scale}


def _patterns(plain: Collection[str], quantized: Collection[str]) -> list[str]:
    """For `ignore`. Loaders rename modules, so each is matched by a part of its name that no quantized one has."""
    taken, patterns = {part for name in quantized for part in name.split(".")}, []
    for name in plain:
        own = next((part for part in name.split(".") if part not in taken and not part.isdigit()), None)
        patterns.append(name if own is None else rf"re:(.*\.)?{re.escape(own)}(\..*)?$")
    return sorted(set(patterns))

"""The schemes of `qat.scheme`: the format that each of a model's tensors gets, and the model as its file stores it.

| scheme | linear layers in the blocks | embedding and head, tied or not | all else: norms, biases, routers |
| --- | --- | --- | --- |
| q4_0 | Q4_0 | Q8_0 | fp32 |
| q8_0 | Q8_0 | Q8_0 | fp32 |
| w4a16 | int4 in groups | bf16 | bf16 |
| nvfp4 | NVFP4 | bf16 | bf16 |

The contract with export: `stored_tensors(backbone, layout_of(backbone, scheme, group_size), world)` yields each
tensor under its name in the Hugging Face checkpoint, with exactly the codes and scales that training's forward pass
uses at that step. A writer packs them as they are. It never derives a scale again, and never goes through
`models/export.py`'s half precision. The model may have LoRA and any sharding, and may have been trained without `qat`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from tt_ext.compression.formats import NVFP4, Q4_0, Q8_0, W4A16, Format, Quantized, TrainedScales
from tt_ext.errors import UserError
from tt_ext.models.backbone import Backbone
from tt_ext.models.loading import dither_dtype
from tt_ext.models.lora import is_adapter, merged_parameter
from tt_ext.models.quantize import (
    QuantizableLinear,
    full_parameter,
    is_linear,
    is_transposed,
    must_stay_exact,
    quantizer_of,
)
from tt_ext.models.rounding import without_dither
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.world import World

Scheme = Literal["q4_0", "q8_0", "w4a16", "nvfp4"]
StoredTensors = Iterator[tuple[str, Quantized | Tensor]]

GGUF_SCHEMES = ("q4_0", "q8_0")  # The others are for compressed-tensors.
GROUP_SIZES = (128, 64, 32)  # of w4a16: those that vLLM's kernels run
# vLLM joins each of these sets of layers into one matrix, which has one global scale.
_FUSED = {
    "qkv": r"[qkv]_proj",
    "gate_up": r"gate_proj|up_proj|w1|w3",
    "qkv_a": r"q_a_proj|kv_a_proj_with_mqa",
}


@dataclass(frozen=True)
class Layout:
    """A scheme, applied to one model."""

    scheme: Scheme
    layers: Format  # of the linear layers. For w4a16, its `block_size` is the group size.
    formats: Mapping[str, Format]  # by the backbone's name of a parameter; a tied one under both of its names
    plain_dtype: torch.dtype  # of every other tensor

    def fused_sets(self) -> list[list[str]]:
        """The matrices that have a global scale, in the sets that share one."""
        sets: dict[tuple[str, str], list[str]] = {}
        for name in self.formats if isinstance(self.layers, NVFP4) else ():
            parent, _, leaf = name.removesuffix(".weight").rpartition(".")
            fused = next((key for key, leaves in _FUSED.items() if re.fullmatch(leaves, leaf)), leaf)
            sets.setdefault((parent, fused), []).append(name)
        return list(sets.values())


def layout_of(backbone: Backbone, scheme: Scheme, group_size: int | None = None) -> Layout:
    """Refuses a model that the scheme cannot hold. It needs no weights, so the model may be on the meta device.

    Without `group_size`, w4a16 takes the largest that fits every layer.
    """
    widths = _linear_widths(backbone, scheme)
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths.values())]
    layers = {
        "q4_0": Q4_0(),
        "q8_0": Q8_0(),
        "w4a16": W4A16(group_size or next(iter(fitting), GROUP_SIZES[-1])),
        "nvfp4": NVFP4(),
    }[scheme]
    formats = dict.fromkeys(widths, layers)
    if scheme in GGUF_SCHEMES:
        for module in (backbone.embedding_name, backbone.head_name):
            formats[f"{module}.weight"] = Q8_0()
        widths[f"{backbone.embedding_name}.weight"] = _width(
            backbone.module.get_submodule(backbone.embedding_name)
        )
        widths[f"{backbone.head_name}.weight"] = _width(backbone.head_module())
    for name, width in widths.items():
        if width % (size := formats[name].block_size):
            way_out = "No scheme fits it." if width % NVFP4().block_size else "Only nvfp4 may fit it."
            if scheme == "w4a16" and fitting:
                way_out = f"Set qat.group_size={fitting[0]}."
            raise _refusal(
                backbone, scheme, f"{name} has rows of {width} values, not a multiple of {size}. {way_out}"
            )
    return Layout(scheme, layers, formats, torch.float32 if scheme in GGUF_SCHEMES else torch.bfloat16)


def _linear_widths(backbone: Backbone, scheme: Scheme) -> dict[str, int]:
    in_blocks, widths = {module for block in backbone.blocks() for module in block.modules()}, {}
    for name, module in backbone.module.named_modules():
        if module not in in_blocks or is_adapter(f"{name}.weight") or must_stay_exact(name):
            continue
        if name.endswith(".experts") and next(module.parameters(recurse=False), None) is not None:
            raise _refusal(
                backbone, scheme, f"tt_ext does not round fused experts, such as {name}. Use a dense model."
            )
        if is_linear(module) or isinstance(module, QuantizableLinear) or hasattr(module, "lora_a"):
            if is_transposed(module):
                raise _refusal(
                    backbone, scheme, f"{name} is a Conv1D, stored transposed. Use another family."
                )
            widths[f"{name}.weight"] = _width(module)
    return widths


def _width(module: nn.Module) -> int:
    return (quantizer_of(module, "weight") or module.get_parameter("weight")).shape[-1]


def _refusal(backbone: Backbone, scheme: Scheme, reason: str) -> UserError:
    return UserError(f"{scheme} cannot hold {backbone.settings.weights.label}: {reason}")


def final_names(backbone: Backbone, layout: Layout) -> dict[str, str]:
    """From the checkpoint's name of each quantized matrix to the backbone's. It reads the files' headers."""
    names = {}
    for name in layout.formats:
        if (final := backbone.checkpoint.final_name(name)) is None:
            reason = f"its files store {name} in another shape than the model runs it in. Use another family."
            raise _refusal(backbone, layout.scheme, reason)
        names[final] = name
    return names


@torch.no_grad()
def stored_tensors(backbone: Backbone, layout: Layout, world: World) -> StoredTensors:
    """The tensors of `final/`, on the CPU, one at a time. A plain `Tensor` is in `layout.plain_dtype`.

    Rows are in transformers' order. A tied head is there only if the source checkpoint stores it too. This is a
    collective: every rank must read it to the end. The live weights are only read.
    """
    checkpoint, global_scales = backbone.checkpoint, dict[str, Tensor | None]()
    for names in layout.fused_sets():
        largest = torch.stack([_trained_value(backbone, name).abs().amax().cpu() for name in names]).amax()
        global_scales |= dict.fromkeys(names, layout.layers.global_scale(largest))
    own_names = final_names(backbone, layout)

    def has_own_scales(name: str) -> bool:
        layer = backbone.module.get_submodule(name.rpartition(".")[0])
        return name in layout.formats and getattr(layer, "weight_format", None) == layout.formats[name]

    def value(name: str, _: torch.dtype) -> Tensor:
        if has_own_scales(
            name
        ):  # Side by side, so that the scales follow any change to the order of the rows.
            return torch.cat(_weight_and_scales(backbone, name), dim=1)
        return _trained_value(backbone, name, as_computed=name not in layout.formats)

    for stored_name, tensor in checkpoint.final_tensors(value, torch.float32, world):
        tensor = tensor.cpu()
        if (name := own_names.get(stored_name)) is None:
            yield stored_name, tensor.to(layout.plain_dtype) if tensor.is_floating_point() else tensor
            continue
        format, trained = layout.formats[name], None
        if has_own_scales(name):
            blocks = tensor.shape[1] // (format.block_size + 2)
            tensor, *scales = tensor.split([blocks * format.block_size, blocks, blocks], dim=1)
            trained = TrainedScales(*scales)
        quantized = format.quantize(tensor, global_scales.get(name), trained)
        if not is_finite(quantized.scales.float()):
            raise _refusal(
                backbone, layout.scheme, f"{stored_name} is too large, or not finite. Use an earlier step."
            )
        yield stored_name, quantized


def _weight_and_scales(backbone: Backbone, name: str) -> list[Tensor]:
    return [full_parameter(backbone.module, name + ending) for ending in ("", "_step", "_gain")]


def _trained_value(backbone: Backbone, name: str, as_computed: bool = False) -> Tensor:
    """One whole parameter in fp32, with its adapter or its token rows merged in. This is a collective.

    A tensor that is not rounded is `as_computed`: a run in half precision casts it for the forward pass.
    """
    root, (owner_name, _, kind) = backbone.module, name.rpartition(".")
    owner, parameter, tensor = (
        root.get_submodule(owner_name),
        root.get_parameter(name),
        full_parameter(root, name),
    )
    if not tensor.is_floating_point():
        return tensor
    if kind == "weight" and (format := getattr(owner, "weight_format", None)):
        weight, *scales = _weight_and_scales(
            backbone, name
        )  # for a file of another scheme than it was trained for
        return format.rounded(weight, None, TrainedScales(*scales))
    if hasattr(owner, "lora_a"):
        # In fp32, the last bit of a matrix product depends on the device and on its number of threads.
        return merged_parameter(owner, kind, tensor, torch.float64)
    if parameter.requires_grad and as_computed and backbone.dtype != torch.float32:
        return tensor.to(backbone.dtype).float()
    if parameter.requires_grad and (dither := dither_dtype(backbone)):
        return without_dither(tensor, dither, next(n for n, p in root.named_parameters() if p is parameter))
    for of, rows in backbone.token_rows().items():
        if root.get_submodule(of).weight is parameter:
            tensor = tensor.float().index_copy(0, rows.ids, rows.trained_rows(tensor))
    return tensor.float()

"""The parts that are kept, and the smaller model that they make."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tt_ext.compression.pruning.layerwise import LayerwiseModel, TensorFile
from tt_ext.compression.pruning.shape import Axis, Original, Shape, axes_of
from tt_ext.errors import UserError
from tt_ext.models import loading
from tt_ext.models.hf import architecture
from tt_ext.models.hf.backbone import TransformersBackbone
from tt_ext.models.settings import ModelSettings
from tt_ext.models.weights import Weights
from tt_ext.runtime.device import is_finite


class Teacher:
    """The model that is pruned, with its weights."""

    def __init__(self, original: Original, weights: Weights, device: torch.device) -> None:
        self.original, self.weights, self.device = original, weights, device
        self.backbone = TransformersBackbone(ModelSettings(weights, frozen=True), torch.float32)
        loading.match_checkpoint(self.backbone)
        self.checkpoint: Any = self.backbone.checkpoint
        self.model = LayerwiseModel(self.backbone.module, self._read, device)
        self.final_norm = f"{self.model.block_names[0].rpartition('.layers.')[0]}.norm"  # if it has widths
        self._dtypes = {name: x.dtype for name, x in self.backbone.module.state_dict().items()}

    def _read(self, name: str) -> Tensor:
        devices = loading.Devices(self.device, self.device)
        stored, stored_name = self.checkpoint.read(name), self.checkpoint.stored_name(name)
        return loading.converted(stored, self._dtypes[name], devices, self.weights.label, stored_name)


@dataclass(frozen=True)
class Selection:
    """The numbers, in the original and in its order, of what is kept. A part that is not listed is kept whole."""

    layers: list[int]
    hidden: Tensor | None = None
    heads: dict[int, Tensor] = dataclasses.field(
        default_factory=dict
    )  # by the layer's number in the original
    mlp: dict[int, Tensor] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "layers": self.layers,
            "hidden_channels": None if self.hidden is None else self.hidden.tolist(),
            "attention_heads": {str(layer): kept.tolist() for layer, kept in self.heads.items()},
            "mlp_channels": {str(layer): kept.tolist() for layer, kept in self.mlp.items()},
        }


def columns_of(units: Tensor, width: int) -> Tensor:
    """The channels of those heads."""
    return (units[:, None] * width + torch.arange(width, device=units.device)).flatten()


@dataclass(frozen=True)
class PrunedModel:
    """It holds no weight: each tensor is cut from the teacher's when it is read, unless `refitted` has it."""

    teacher: Teacher
    shape: Shape
    selection: Selection
    refitted: TensorFile | None = None  # by the teacher's names, and already cut

    def layerwise(self, as_stored: bool = True) -> LayerwiseModel:
        """`as_stored` rounds the tensors that are computed, as writing them does."""
        teacher, original = self.teacher, self.teacher.original
        config = original.config_of(self.shape, self.selection.layers)
        if not teacher.checkpoint.ties_word_embeddings():
            config.tie_word_embeddings = False
        module = architecture.build_on_meta(config, torch.float32, original.label)
        architecture.drop_other_modalities(module)
        new_names = architecture.find_blocks(module)
        names = dict(
            zip(new_names, (teacher.model.block_names[x] for x in self.selection.layers), strict=True)
        )

        def read(name: str) -> Tensor:
            block = next((block for block in names if name.startswith(f"{block}.")), "")
            value = self.tensor(names.get(block, "") + name.removeprefix(block))
            return (
                value.to(teacher.weights.stored_dtype).float() if as_stored and original.has_widths else value
            )

        return LayerwiseModel(module, read, teacher.device)

    def tensor(self, name: str) -> Tensor:
        """By its name in the teacher."""
        if self.refitted is not None and name in self.refitted:
            value = self.refitted[name]
        else:
            value = self.cut(name, self.teacher.model.read(name))
        return self._with_gemmas_scales(name, value) if self.teacher.original.is_gemma else value

    def cut(self, name: str, value: Tensor) -> Tensor:
        if not self.teacher.original.has_widths:
            return value
        layer = int(found[1]) if (found := re.search(r"\.layers\.(\d+)\.", name)) else -1
        for dimension, axis in enumerate(axes_of(name, value.dim())):
            if axis and (kept := self._kept(axis, layer)) is not None:
                value = value.index_select(dimension, kept)
        return value

    def _kept(self, axis: Axis, layer: int) -> Tensor | None:
        original, selection = self.teacher.original, self.selection
        sizes = original.axis_sizes(original.shape)
        if axis == "hidden":
            return selection.hidden
        if axis in ("mlp", "gate_up"):
            mlp = selection.mlp.get(layer)
            return mlp if mlp is None or axis == "mlp" else torch.cat([mlp, mlp + sizes["mlp"]])
        if (heads := selection.heads.get(layer)) is None:
            return None
        kept_sizes = original.axis_sizes(self.shape)
        kv_heads = heads[:: kept_sizes["q"] // kept_sizes["kv"]] // (sizes["q"] // sizes["kv"])
        q, kv = columns_of(heads, original.head_dim), columns_of(kv_heads, original.head_dim)
        return {"q": q, "kv": kv, "qkv": torch.cat([q, kv + sizes["q"], kv + sizes["q"] + sizes["kv"]])}[axis]

    def _with_gemmas_scales(self, name: str, value: Tensor) -> Tensor:
        """Gemma scales embeddings and queries by numbers that follow from its shape. The weights undo their change."""
        teacher, original = self.teacher, self.teacher.original
        backbone, module = teacher.backbone, name.removesuffix(".weight")
        factor = (original.text.hidden_size / self.shape.hidden_size) ** 0.5
        if module == backbone.embedding_name or (module == backbone.head_name and backbone.is_tied()):
            return value * factor
        if module == teacher.final_norm and backbone.is_tied():
            gain = 1 / factor
        elif module.endswith(".q_norm"):
            gain = (original.query_scalar(self.shape) / original.text.query_pre_attn_scalar) ** 0.5
        else:
            gain = 1
        return value if gain == 1 else (1 + value) * gain - 1  # Its norms multiply by 1 + weight.

    def stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """In the names and dtypes of the teacher's files, with what text never reaches, such as a vision tower."""
        teacher, layers = self.teacher, self.selection.layers
        sources, count = teacher.checkpoint.sources, teacher.original.shape.num_hidden_layers
        in_model = teacher.backbone.module.state_dict().keys() & sources.keys()
        names = {sources[name].stored[0][0]: name for name in in_model}
        first = next(name for name in sorted(in_model) if name.startswith(f"{teacher.model.block_names[0]}."))
        prefix = sources[first].stored[0][0].partition(".0.")[0]
        for stored in sorted(teacher.weights.shapes):
            new_name = stored
            if found := re.fullmatch(rf"{re.escape(prefix)}\.(\d+)(\..*)", stored):
                if (layer := int(found[1])) < count and layer not in layers:
                    continue
                # Layers for multi-token prediction are numbered after the last.
                new_name = (
                    f"{prefix}.{sum(kept < layer for kept in layers) + max(0, layer - count)}{found[2]}"
                )
            if not (teacher.original.has_widths and stored in names):
                yield new_name, teacher.weights.read(stored).clone()
                continue
            value = self.tensor(names[stored]).to(teacher.weights.read(stored, slice(1)).dtype)
            if not is_finite(value):
                raise UserError(
                    f"{new_name} is too large for {value.dtype} once refitted. Set prune.refit=False."
                )
            yield new_name, value.cpu().contiguous()

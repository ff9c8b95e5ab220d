"""A model's shape: what config.json says of it, and which axes of its tensors it sets."""

import copy
import functools
import json
import math
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from transformers import CONFIG_MAPPING

from tt_ext.errors import UserError
from tt_ext.models.hf import architecture
from tt_ext.models.weights import Weights
from tt_ext.runtime.files import read_json

Axis = Literal["hidden", "mlp", "gate_up", "q", "kv", "qkv"]

FAMILIES = "dense Llama, Mistral, Qwen2, Qwen3, Phi-3 and Gemma 3"
_WIDTH_TYPES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma3_text")
# For these, llama.cpp takes a head's width to be hidden_size / num_attention_heads. For Qwen2, so does vLLM.
_DERIVED_HEAD_DIM = ("qwen2", "phi3")
_AXES: dict[str, tuple[Axis | None, ...]] = {
    "q_proj": ("q", "hidden"),
    "[kv]_proj": ("kv", "hidden"),
    "qkv_proj": ("qkv", "hidden"),
    "o_proj": ("hidden", "q"),
    "gate_proj|up_proj": ("mlp", "hidden"),
    "gate_up_proj": ("gate_up", "hidden"),
    "down_proj": ("hidden", "mlp"),
    r"norm|\w+_layernorm": ("hidden",),
    "embed_tokens|lm_head|mm_input_projection_weight": (None, "hidden"),
}
# Fields of config.json that list layers by number, and fields that count the first layers of some kind.
_LAYER_NUMBERS = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "attn_layer_indices", "attention_layers")
_LAYER_COUNTS = ("max_window_layers", "first_k_dense_replace", "num_dense_layers")
_GEMMA_27B_LAYERS = 62


class Shape(NamedTuple):
    """The widths are None for a family that can only lose layers."""

    num_hidden_layers: int
    hidden_size: int | None = None
    intermediate_size: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None

    def as_dict(self) -> dict[str, int]:
        return {key: value for key, value in self._asdict().items() if value is not None}

    def changes_from(self, original: "Shape") -> str:
        was = original.as_dict()
        return ", ".join(f"{key} {was[key]} to {x}" for key, x in self.as_dict().items() if x != was[key])


class Original:
    """The model to prune, as its config.json describes it. No weight is read."""

    def __init__(self, weights: Weights) -> None:
        self.label, self.fields = weights.label, read_json(weights.folder / "config.json")
        config = architecture.read_config(weights.folder, self.label)
        if getattr(config, "quantization_config", None):
            raise UserError(
                f"{self.label} is quantized, so it cannot be pruned. Use its unquantized checkpoint."
            )
        module = architecture.build_on_meta(config, torch.float32, self.label)
        self.text = text = architecture.text_config_of(module)
        self.model_type: str = config.model_type
        self.is_gemma = text.model_type == "gemma3_text"
        self.has_widths = text.model_type in _WIDTH_TYPES and (text is config or self.model_type == "gemma3")
        self.has_derived_head_dim = text.model_type in _DERIVED_HEAD_DIM
        self.params = sum(p.numel() for p in module.parameters())

        architecture.drop_other_modalities(module)
        blocks = architecture.find_blocks(module)
        if len(blocks) != getattr(text, "num_hidden_layers", None):
            raise self.refusal("its layers are not one list of num_hidden_layers")
        inner = tuple(f"{name}." for name in blocks)
        self.outer_tensors = {
            name: x for name, x in _tensor_shapes(module).items() if not name.startswith(inner)
        }
        self.layer_params = [sum(p.numel() for p in block.parameters()) for block in blocks.values()]
        self.layer_tensors = [_tensor_shapes(block) for block in blocks.values()]
        self.shape = Shape(len(blocks))
        if self.has_widths:
            self.shape = Shape(*(getattr(text, key) for key in Shape._fields))
            self.head_dim: int = next(iter(blocks.values())).get_submodule("self_attn").head_dim  # type: ignore[assignment]

    def refusal(self, reason: str) -> UserError:
        return UserError(
            f"{self.label} ({self.model_type}) cannot be pruned: {reason}.\n"
            "Distil it into an existing small model instead, with student=DIR_OR_HUB_ID."
        )

    def layer_kinds(self) -> list[str]:
        """Equal for layers that have the same tensors and the same entries in the config's per-layer lists."""
        lists = _per_layer_lists(self.text.to_dict(), self.shape.num_hidden_layers).values()
        return [str(kind) for kind in zip(self.layer_tensors, *lists, strict=True)]

    def params_of(self, shape: Shape, layers: Sequence[int] = ()) -> int:
        """Without `layers`, the first ones count as kept. That matters only if they differ in size."""
        kept_layers = layers or range(shape.num_hidden_layers)
        dropped = sum(self.layer_params) - sum(self.layer_params[layer] for layer in kept_layers)
        if not self.has_widths:
            return self.params - dropped
        was, now = self.axis_sizes(self.shape), self.axis_sizes(shape)

        def removed(tensors: Mapping[str, tuple[int, ...]]) -> int:
            total = 0
            for name, sizes in tensors.items():
                axes = zip(sizes, axes_of(name, len(sizes)), strict=True)
                total += math.prod(sizes) - math.prod(
                    n - was[axis] + now[axis] if axis else n for n, axis in axes
                )
            return total

        return (
            self.params
            - dropped
            - removed(self.outer_tensors)
            - len(kept_layers) * removed(self.layer_tensors[0])
        )

    def axis_sizes(self, shape: Shape) -> dict[Axis, int]:
        _, hidden, mlp, heads, kv_heads = shape.as_dict().values()
        q, kv = heads * self.head_dim, kv_heads * self.head_dim
        return {"hidden": hidden, "mlp": mlp, "gate_up": 2 * mlp, "q": q, "kv": kv, "qkv": q + 2 * kv}

    def pruned_fields(self, shape: Shape, layers: Sequence[int]) -> dict[str, Any]:
        """config.json for the model that keeps `layers`: an edited copy, which older versions can read too."""
        fields = copy.deepcopy(self.fields)
        outer = fields.get("thinker_config") or fields
        text = outer.get("text_config") or outer
        count = self.shape.num_hidden_layers
        if len(layers) < count:
            for key, values in _per_layer_lists(self.text.to_dict() | text, count).items():
                kept = [values[layer] for layer in layers]
                # A list that transformers derives is written only if it would now derive another.
                if key in text or kept != list(values[: len(kept)]):
                    text[key] = "".join(kept) if isinstance(values, str) else kept
            for key in _LAYER_NUMBERS:
                if isinstance(text.get(key), list) and all(type(x) is int for x in text[key]):
                    text[key] = [new for new, old in enumerate(layers) if old in text[key]]
            if isinstance(own := text.get("per_layer_config"), dict):
                numbers = {int(key): value for key, value in own.items()}
                text["per_layer_config"] = {
                    str(new): numbers[old] for new, old in enumerate(layers) if old in numbers
                }
            for key in _LAYER_COUNTS:
                if type(text.get(key)) is int:
                    text[key] = sum(layer < text[key] for layer in layers)
        text |= {self.text.attribute_map.get(key, key): value for key, value in shape.as_dict().items()}
        if self.has_widths:
            text["head_dim"] = self.head_dim
        if self.is_gemma:
            text["query_pre_attn_scalar"] = self.query_scalar(shape)
        if "hidden_size" in outer and self.has_widths:
            outer["hidden_size"] = shape.hidden_size
        return fields

    def query_scalar(self, shape: Shape) -> float:
        """Gemma's `query_pre_attn_scalar`. llama.cpp derives it from the shape, so it must stay what it derives."""

        def derived(of: Shape) -> int:
            layers, hidden, _, heads, _ = of.as_dict().values()
            return hidden // heads if layers == _GEMMA_27B_LAYERS else self.head_dim

        scalar = self.text.query_pre_attn_scalar
        return derived(shape) if scalar == derived(self.shape) else scalar

    def config_of(self, shape: Shape, layers: Sequence[int]) -> Any:
        fields = self.pruned_fields(shape, layers)
        try:
            # Through a file, since only that way does transformers read its own spelling of infinity.
            with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
                json.dump(fields, file)
                file.flush()
                config = CONFIG_MAPPING[fields["model_type"]].from_json_file(file.name)
        except Exception as error:  # Its validators raise types of their own.
            raise UserError(
                f"transformers has no {self.model_type} model with {shape.changes_from(self.shape)}: "
                f"{architecture.in_one_line(error)}. Choose another shape, or set only prune.params."
            ) from error
        return getattr(config, "thinker_config", None) or config

    def may_keep(self, layers: Sequence[int]) -> bool:
        """Whether a config can describe just these layers. Some families derive a layer's kind from its number.

        A repeating pattern, such as Gemma's, must be kept: llama.cpp and some configs know only its period.
        """
        kinds = self.layer_kinds()
        if [kinds[layer] for layer in layers] == kinds[: len(layers)]:
            return True
        if any(kinds[period:] == kinds[:-period] for period in range(1, len(kinds) // 2 + 1)):
            return False
        try:
            config = self.config_of(self.shape._replace(num_hidden_layers=len(layers)), layers)
            module = architecture.build_on_meta(config, torch.float32, self.label)
        except UserError:
            return False
        architecture.drop_other_modalities(module)
        built = [_tensor_shapes(block) for block in architecture.find_blocks(module).values()]
        return built == [self.layer_tensors[layer] for layer in layers]


@functools.cache
def axes_of(name: str, dimensions: int) -> tuple[Axis | None, ...]:
    """For a tensor of one of the families that can lose width."""
    module = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    axes = next((axes for modules, axes in _AXES.items() if re.fullmatch(modules, module)), ())
    return (*axes, *[None] * dimensions)[:dimensions]


def _tensor_shapes(block: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(p.shape) for name, p in block.named_parameters()}


def _per_layer_lists(fields: Mapping[str, Any], count: int) -> dict[str, Sequence[Any]]:
    def has_an_entry_per_layer(key: str, value: Any) -> bool:
        if key in _LAYER_NUMBERS and isinstance(value, list) and all(type(x) is int for x in value):
            return False
        is_list = isinstance(value, list) and not key.endswith(("_id", "_ids", "architectures"))
        return (is_list or (isinstance(value, str) and key.endswith("pattern"))) and len(value) == count

    return {key: value for key, value in fields.items() if has_an_entry_per_layer(key, value)}

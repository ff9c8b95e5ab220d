"""Maps a checkpoint's tensors to the model's, with transformers' own renamings and conversions."""

import copy
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from tt_ext.errors import UserError
from tt_ext.models.adapters import AdapterNaming, PeftAdapter
from tt_ext.models.backbone import Merged, NamedTensors
from tt_ext.models.hf.architecture import (
    embedding_and_head_names,
    find_blocks,
    in_one_line,
    is_tied,
    stays_fp32,
    text_config_of,
)
from tt_ext.models.lora import is_adapter
from tt_ext.models.rounding import round_stochastically
from tt_ext.models.settings import ModelSettings
from tt_ext.models.weights import MISMATCH_HINT, Shape
from tt_ext.runtime.world import World

# Where the text model is, and its head: in a text-only class, a multimodal one, and that before transformers 4.52.
_HEADS_BY_PREFIX = {
    "model.": "lm_head",
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.text_model.": "lm_head",  # Idefics and SmolVLM
    "thinker.model.": "thinker.lm_head",  # Qwen's Omni models
}


@dataclass(eq=False)
class Source:
    """Stored tensors that become model tensors together, such as one layer's experts. Most are one to one."""

    first_name: str
    converter: Any  # None if the tensor is only renamed
    stored: list[tuple[str, str | None]] = field(default_factory=list)  # each name, and its pattern
    shapes: dict[str, Shape] = field(default_factory=dict)  # of the model's tensors that they give


class TransformersCheckpoint:
    """A `Checkpoint`. Build it before the model is changed in any way. It opens the files only when it must."""

    def __init__(self, model: Any, settings: ModelSettings, is_multimodal: bool) -> None:
        self.model, self.weights, self._is_multimodal = model, settings.weights, is_multimodal
        self._trained_adapter = None if settings.frozen else settings.adapter
        self._transforms = get_model_conversion_mapping(model)
        state = model.state_dict(keep_vars=True)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        by_tensor: dict[int, list[str]] = {}
        for name, tensor in state.items():
            by_tensor.setdefault(id(tensor), []).append(name)
        self._tied_names = {name: by_tensor[id(tensor)] for name, tensor in state.items()}
        self._last_converted: tuple[Source, dict[str, Tensor]] | None = None

    @functools.cached_property
    def sources(self) -> dict[str, Source]:
        """By the name of the model's tensor."""
        renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        context = (self.model.base_model_prefix, self._shapes)
        by_first_name: dict[str, Source] = {}
        for stored in sorted(self.weights.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, *context)
            if name not in self._shapes and stored in self._shapes:
                name, pattern = stored, None
            if name in self._shapes:
                source = by_first_name.setdefault(name, Source(name, by_pattern.get(pattern)))
                source.stored.append((stored, pattern))
        for source in by_first_name.values():
            empty = self._convert(source, lambda name: torch.empty(self.weights.shapes[name], device="meta"))
            source.shapes = {name: tuple(tensor.shape) for name, tensor in empty.items()}
        return {name: source for source in by_first_name.values() for name in source.shapes}

    def _stored_as(self, name: str) -> str | None:
        """The model's name under which the checkpoint has this tensor: its own, or that of one tied to it."""
        return next((each for each in (name, *self._tied_names.get(name, ())) if each in self.sources), None)

    def has(self, name: str) -> bool:
        return name in self.sources

    def stored_name(self, name: str) -> str:
        source = self.sources.get(name)
        return name if source is None or source.converter is not None else source.stored[0][0]

    def check(self) -> None:
        label = self.weights.label
        for name in filter(self._shapes.__contains__, self.model.state_dict()):
            if (stored_as := self._stored_as(name)) is None:
                raise UserError(f"{label} has no tensor {name}. {MISMATCH_HINT}")
            if (shape := self.sources[stored_as].shapes[stored_as]) != self._shapes[name]:
                raise UserError(
                    f"{label}: {name} has shape {shape}, not {self._shapes[name]}. {MISMATCH_HINT}"
                )
        lists = {name.rpartition(".")[0] for name in find_blocks(self.model)}
        used = [
            stored
            for name, source in self.sources.items()
            for stored, _ in source.stored
            if _starts(name, lists)
        ]
        stored_lists = {re.split(r"\.\d+\.", stored)[0] for stored in used}
        for stored in self._unused(self.sources):
            is_weight = stored.endswith(".weight") or len(self.weights.shapes[stored]) in (1, 3)
            if is_weight and _starts(stored, stored_lists) and not self._is_spare(stored):
                raise UserError(
                    f"{label} has a tensor {stored} that the model has no place for. {MISMATCH_HINT}"
                )
        self._adapted  # noqa: B018 (refuses an adapter that could not be exported)

    def _unused(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that give none of `names`."""
        used = {stored for name in names if name in self.sources for stored, _ in self.sources[name].stored}
        return sorted(self.weights.shapes.keys() - used)

    def adapter_naming(self, adapter: PeftAdapter) -> AdapterNaming:
        unused = _names_outside_text_model(adapter) if self._is_multimodal else set()
        return AdapterNaming(_adapter_renaming(adapter, find_blocks(self.model)), unused)

    @functools.cached_property
    def _adapted(self) -> dict[str, tuple[PeftAdapter, str]]:
        """By stored name, the tensors of a student's adapter that text never reaches. An export must keep them."""
        if (adapter := self._trained_adapter) is None:
            return {}
        renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        adapted = {}
        for name in self.adapter_naming(adapter).unused:
            if is_adapter(name) and not name.endswith(".lora_a.weight"):
                continue
            target = name.replace(".lora_a.weight", ".weight")
            renamed, _ = rename_source_key(target, renamings, [], self.model.base_model_prefix, self._shapes)
            sources = [self.sources[each] for each in (target, renamed) if each in self.sources]
            options = [source.stored[0][0] for source in sources if source.converter is None]
            options += [target, target.removeprefix("model.")]
            if (stored := next((each for each in options if each in self.weights.shapes), None)) is None:
                raise adapter.refusal(
                    f"changes {target}, a tensor that its base model stores in another form"
                )
            adapted[stored] = adapter, name
        return adapted

    def _read_stored(self, stored: str) -> Tensor:
        """A tensor that training does not change, by its name in the files, with the starting adapter merged in."""
        value = self.weights.read(stored)
        if stored not in self._adapted:
            return value.clone()
        adapter, name = self._adapted[stored]
        module = name.removesuffix(".lora_a.weight")
        new = adapter.merged(module, value) if module in adapter.layers else adapter.read(name).float()
        return round_stochastically(new.clone(), value.dtype, stored)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A slice of dim 0. A tensor that needs a conversion is read whole, so one layer's experts at most."""
        name = self._stored_as(name) or name
        source = self.sources[name]
        if source.converter is None:
            stored = source.stored[0][0]
            return (
                self._read_stored(stored)[rows]
                if stored in self._adapted
                else self.weights.read(stored, rows)
            )
        if self._last_converted is None or self._last_converted[0] is not source:
            self._last_converted = None  # Frees the last one first.
            self._last_converted = source, self._convert(source, self.weights.read)
        return self._last_converted[1][name][rows]

    def release(self) -> None:
        self._last_converted = None

    def final_tensors(self, merged: Merged, dtype: torch.dtype, world: World) -> NamedTensors:
        """In the source checkpoint's own names and layout, with its tensors for other modalities."""
        model = self.model
        buffers = dict(model.named_buffers(remove_duplicate=False))

        def value(name: str) -> Tensor:
            if name in buffers:
                return buffers[name]
            return merged(name, torch.float32 if stays_fp32(model, name, dtype) else dtype)

        in_model = [name for name in model.state_dict(keep_vars=True) if name in self.sources]
        for source in dict.fromkeys(self.sources[name] for name in in_model):
            # Copies, because safetensors refuses tensors that share memory, as tied ones and split experts do.
            for name, tensor in self._to_stored(
                source, {name: value(name) for name in source.shapes}
            ).items():
                yield name, tensor.to("cpu", copy=True)
        head = f"{embedding_and_head_names(model)[1]}.weight"
        if head not in self.sources and not is_tied(model):  # An adapter has untied it.
            yield head, value(head)
        if world.is_main:
            yield from ((name, self._read_stored(name)) for name in self._unused(in_model))

    def final_name(self, name: str) -> str | None:
        source = self.sources.get(name)
        return self.stored_name(name) if source is None or source.converter is None else None

    def ties_word_embeddings(self) -> bool:
        # A model that ties other tensors than its head, such as a bias, keeps its own setting.
        return is_tied(self.model) or getattr(self.model.config, "tie_word_embeddings", False)

    def peft_tensors(self, trained: NamedTensors) -> NamedTensors:
        if self._trained_adapter is None:
            return trained
        rename = self.adapter_naming(self._trained_adapter).of_parameter
        return ((rename(name), tensor) for name, tensor in trained)

    def peft_target(self, module_name: str) -> str:
        """The full name, since a short one may also match a vision tower, or a layer of another role."""
        return module_name

    def _to_stored(self, source: Source, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the model's tensors that `source` gives, back to the checkpoint's names and layout."""
        if source.converter is None:
            return {source.stored[0][0]: tensors[source.first_name]}
        # from_pretrained leaves these on the model, for save_pretrained to reverse.
        self.model._weight_conversions = [each for each in self._transforms if each.was_used()]
        return revert_weight_conversion(self.model, dict(tensors))

    def _convert(self, source: Source, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if source.converter is None:
            return {source.first_name: read(source.stored[0][0])}
        converter = copy.deepcopy(source.converter)
        for stored, pattern in source.stored:
            converter.add_tensor(source.first_name, stored, pattern, read(stored))
        try:
            converted = converter.convert(source.first_name, model=self._as_built(), config=self.model.config)
        except Exception as error:
            raise UserError(
                f"{self.weights.label}: cannot assemble {source.first_name} ({in_one_line(error)}). {MISMATCH_HINT}"
            ) from error
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def _as_built(self) -> Any:
        """Some conversions look at the shape of the model's parameter, which quantization has changed since."""

        def get_parameter(name: str) -> Tensor:
            return torch.empty(self._shapes[name], device="meta")

        return SimpleNamespace(
            config=self.model.config,
            get_parameter=get_parameter,
            get_parameter_or_buffer=get_parameter,
            get_submodule=self.model.get_submodule,
        )

    def _is_spare(self, stored: str) -> bool:
        """Whether it is a tensor that transformers expects not to use, such as a multi-token prediction layer."""
        config = text_config_of(self.model)
        patterns = [r"inv_freq$", *(self.model._keys_to_ignore_on_load_unexpected or ())]
        for number in range(getattr(config, "num_nextn_predict_layers", None) or 0):
            patterns.append(rf"\.layers\.{config.num_hidden_layers + number}\.")
        names = (stored, stored.replace("language_model.", ""))
        return any(re.search(pattern, name) for pattern in patterns for name in names)


def _starts(name: str, modules: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _adapter_renaming(adapter: PeftAdapter, block_names: Collection[str]) -> Callable[[str], str]:
    """Returns a function from a name in the model to the name that the adapter uses for it."""
    in_model, in_adapter = _text_prefix(block_names), _text_prefix(adapter.layers)

    def rename(name: str) -> str:
        if in_model is None or in_adapter is None:
            return name
        if name.startswith(in_model):
            return in_adapter + name.removeprefix(in_model)
        head = _HEADS_BY_PREFIX[in_model]
        return _HEADS_BY_PREFIX[in_adapter] + name.removeprefix(head) if name.startswith(head) else name

    return rename


def _names_outside_text_model(adapter: PeftAdapter) -> set[str]:
    """For a multimodal base: the adapter's tensors in the vision and audio towers, and in their projectors."""
    if (prefix := _text_prefix(adapter.layers)) is None:
        return set()
    return {name for name in adapter.keys if not name.startswith((prefix, f"{_HEADS_BY_PREFIX[prefix]}."))}


def _text_prefix(names: Collection[str]) -> str | None:
    found = (prefix for prefix in _HEADS_BY_PREFIX for name in names if name.startswith(f"{prefix}layers."))
    return next(found, None)

"""PEFT adapter folders: reading one, putting it on a model, and writing a student's adapters as one.

A setting or a tensor that is not implemented here is refused by name.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors.torch import save_file
from torch import Tensor, nn

from tt_ext.config.sources import base_of, has_tokenizer, is_adapter_folder
from tt_ext.errors import UserError
from tt_ext.models.lora import LoraSettings, add_lora, is_adapter, lora_scaling, merge
from tt_ext.models.quantize import is_linear, is_transposed
from tt_ext.models.weights import HFWeights, Shape, Weights, read_tensor, shapes_in
from tt_ext.runtime import hub
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.files import read_json, write_json

PEFT_PREFIX = "base_model.model."
PEFT_SUFFIXES = {
    "lora_a.weight": "lora_A.weight",
    "lora_b.weight": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
    "token_rows": "token_adapter.trainable_tokens_delta",
}
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_IMPLEMENTED = {
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("modules_to_save", "trainable_token_indices", "base_model_name_or_path", "revision"),
}
# These only describe the adapter, or choose the modules to adapt, which its tensors' names tell us.
_NO_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_core"),
    *("qalora_group_size", "eva_config", "ensure_weight_tying"),
}
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "bias": ("none", None),
    # The others, such as PiSSA and LoftQ, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_MERGE_HINT = "Merge it with PEFT's merge_and_unload(), and give the merged model."


class PeftAdapter:
    """Its tensors are named as in the transformers model, with the suffixes of `LoRALinear`."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.label, self.revision = source, revision
        self.folder = hub.model_folder(source, revision=revision)
        self.config: dict[str, Any] = read_json(self.folder / "adapter_config.json")
        for field, value in sorted(self.config.items(), key=lambda item: item[0] != "peft_type"):
            is_known = field in _IMPLEMENTED or field in _NO_EFFECT
            if value not in _ALLOWED_VALUES[field] if field in _ALLOWED_VALUES else value and not is_known:
                raise self.refusal(f"has {field} = {value!r} in adapter_config.json")

    @functools.cached_property
    def base(self) -> tuple[str, str | None]:
        """The base model's folder or hub id, and its revision."""
        return base_of(self.folder, self.label)

    def refusal(self, what: str) -> UserError:
        return UserError(f"The adapter {self.label} {what}, which tt_ext does not implement. {_MERGE_HINT}")

    @functools.cached_property
    def _file(self) -> Path:
        for name in _WEIGHT_FILES:
            if (file := _hub_file(self.label, self.revision, name)).is_file():
                return file
        raise UserError(f"The adapter {self.label} holds no {' or '.join(_WEIGHT_FILES)}. Download it again.")

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """From each tensor's name to its key in the file."""
        keys = {}
        for key in shapes_in(self._file):
            if "lora_embedding_" in key:
                raise self.refusal(f"has LoRA on an embedding ({key})")
            name = key.removeprefix(PEFT_PREFIX).replace("magnitude_vector.weight", "magnitude_vector")
            for suffix, peft_suffix in PEFT_SUFFIXES.items():
                if name.endswith(f".{peft_suffix}"):
                    name = name.removesuffix(peft_suffix) + suffix
            keys[re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name)] = key
        return keys

    @functools.cached_property
    def shapes(self) -> dict[str, Shape]:
        in_file = shapes_in(self._file)
        return {name: in_file[key] for name, key in self.keys.items()}

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        value = read_tensor(self._file, self.keys[name], self.shapes[name], rows)
        if not is_finite(value):
            raise UserError(
                f"The adapter {self.label}: {self.keys[name]} holds NaN or infinity. Use an earlier checkpoint."
            )
        return value

    @functools.cached_property
    def layers(self) -> dict[str, LoraSettings]:
        """By the name of the adapted module."""
        config = self.config
        modules = [
            name.removesuffix(".lora_a.weight") for name in self.keys if name.endswith(".lora_a.weight")
        ]
        if not modules:
            raise UserError(f"The adapter {self.label} holds no LoRA tensor. Save it again.")
        return {
            module: LoraSettings(
                rank=_by_pattern(config.get("rank_pattern"), module, config.get("r", 8)),
                alpha=_by_pattern(config.get("alpha_pattern"), module, config.get("lora_alpha", 8)),
                dropout=config.get("lora_dropout") or 0.0,
                use_dora=bool(config.get("use_dora")),
                use_rslora=bool(config.get("use_rslora")),
            )
            for module in modules
        }

    def merged(self, module: str, weight: Tensor, rows: slice = slice(None)) -> Tensor:
        """These rows of the module's weight with its LoRA added, in fp32. The module may be a convolution."""
        settings = self.layers[module]
        a, b = self.read(f"{module}.lora_a.weight"), self.read(f"{module}.lora_b.weight", rows)
        magnitude = self.read(f"{module}.magnitude").flatten()[rows] if settings.use_dora else None
        return merge(weight.flatten(1), a.flatten(1), b.flatten(1), settings.scaling, magnitude).view_as(
            weight
        )

    @functools.cached_property
    def token_ids(self) -> dict[str, list[int]]:
        """By the name of an embedding or a head: the tokens whose rows the adapter replaces."""
        indices, found = self.config.get("trainable_token_indices"), {}
        for module in (
            name.removesuffix(".token_rows") for name in self.keys if name.endswith(".token_rows")
        ):
            ids = indices
            if isinstance(indices, dict):
                ids = next((value for key, value in indices.items() if module.endswith(key)), None)
            if ids is None or len(ids) != self.shapes[f"{module}.token_rows"][0]:
                raise UserError(
                    f"The adapter {self.label}: trainable_token_indices in adapter_config.json does not match "
                    f"the token rows that it holds for {module}. Save it again."
                )
            found[module] = ids
        return found

    def trains_in_full(self, name: str) -> bool:
        """Whether a parameter belongs to one of `modules_to_save`. PEFT matches them by the end of the name."""
        parts = name.split(".")
        modules = [".".join(parts[:end]) for end in range(1, len(parts))]
        targets = tuple(self.config.get("modules_to_save") or ())
        return name in self.keys and any(module.endswith(targets) for module in modules)

    def unties(self, embedding: str, head: str) -> bool:
        """Whether it changes one of these two modules and not the other, even if the base model ties them."""
        unties = head in self.layers or any(
            self.trains_in_full(f"{name}.weight") for name in (embedding, head)
        )
        if unties and self.config.get("ensure_weight_tying"):
            raise self.refusal("has ensure_weight_tying = True in adapter_config.json")
        return unties

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers every value and each layer's scaling, wherever the files are."""
        scalings = {module: settings.scaling for module, settings in self.layers.items()}
        digest = xxhash.xxh3_128(json.dumps([scalings, self.token_ids], sort_keys=True).encode())
        for name, shape in sorted(self.shapes.items()):
            digest.update(f"{name}{shape}".encode())
            digest.update(self.read(name).float().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def fingerprint_on(self, base_fingerprint: str) -> str:
        return xxhash.xxh3_128_hexdigest(f"{base_fingerprint} {self.fingerprint}".encode())


def _hub_file(source: str, revision: str | None, name: str) -> Path:
    commit = hub.resolved_revision(source, revision)
    return (
        hub.model_folder(source) if commit is None else hub.download_files(source, commit, (name,))
    ) / name


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """As in PEFT, the first pattern that matches the end of the module's name."""
    matches = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matches, default)


class AdaptedWeights(HFWeights):
    """The base model's checkpoint, with a fingerprint and a tokenizer that take the adapter into account."""

    def __init__(self, adapter: PeftAdapter, base_revision: str | None = None) -> None:
        super().__init__(adapter.base[0], base_revision or adapter.base[1])
        self.adapter = adapter

    @property
    def name(self) -> str:
        return self.adapter.label

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter.folder if has_tokenizer(self.adapter.folder) else self.folder

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.adapter.fingerprint_on(HFWeights(self.label, self.revision).fingerprint)


def open_weights(source: str, revision: str | None = None, base_revision: str | None = None) -> HFWeights:
    """For a model or an adapter. It downloads only configs and tokenizers."""
    if is_adapter_folder(hub.model_folder(source, revision=revision)):
        return AdaptedWeights(PeftAdapter(source, revision), base_revision)
    if base_revision is not None:
        raise UserError(f"base_revision is set, but {source} is not a PEFT adapter. Use `revision`.")
    return HFWeights(source, revision)


class AdapterNaming(NamedTuple):
    """How a model's names match an adapter's."""

    of_parameter: Callable[[str], str]  # from the name in the model to that in the adapter
    unused: Collection[str] = ()  # the adapter's tensors for parts that do not run, such as a vision tower

    def of_module(self, name: str) -> str:
        return self.of_parameter(f"{name}.weight").removesuffix(".weight")


class AttachedAdapter:
    """Gives a model the adapter's layers, and then each parameter's initial value.

    Args:
        root: on the meta device, not yet quantized, with its head untied if `adapter.unties` says so.
        head: the adapter's name for the output projection.
        frozen: for a teacher. LoRA on its head is merged, so that the head is one matrix for the cache.
        dropout: replaces the adapter's own.
    """

    def __init__(
        self,
        adapter: PeftAdapter,
        root: nn.Module,
        naming: AdapterNaming,
        head: str,
        frozen: bool,
        dropout: float | None,
    ) -> None:
        self.adapter, self._frozen, self._unused = adapter, frozen, naming.unused
        self._merged = head if frozen and head in adapter.layers else None
        self.names = {name: naming.of_parameter(name) for name, _ in root.named_parameters()}
        owners = {other: name.rpartition(".")[0] for name, other in self.names.items()}
        layers = {}
        for module, settings in adapter.layers.items():
            if f"{module}.lora_a.weight" in naming.unused:
                continue
            if (owner := owners.get(f"{module}.weight")) is None:
                raise self._mismatch(f"adapts {module}, which its base model does not have")
            if not is_linear(root.get_submodule(owner)):
                raise adapter.refusal(f"has LoRA on {module}, a {type(root.get_submodule(owner)).__name__}")
            layers[owner] = settings if dropout is None else dataclasses.replace(settings, dropout=dropout)
            self.names |= {f"{owner}.{suffix}": f"{module}.{suffix}" for suffix in PEFT_SUFFIXES}
        plain_head = root.get_submodule(owners[f"{head}.weight"]) if self._merged else None
        add_lora(root, layers)
        self._check_shapes({self.names[name]: tuple(p.shape) for name, p in root.named_parameters()}, head)
        if plain_head is not None:
            root.set_submodule(owners[f"{head}.weight"], plain_head)
        for name, parameter in root.named_parameters():
            is_saved = self.has(name) and adapter.trains_in_full(self.names[name])
            is_trained = parameter.requires_grad or is_saved
            parameter.requires_grad_(is_trained and not frozen)

    @property
    def token_ids(self) -> list[int]:
        """A student must keep training these tokens' rows, so that its own adapter/ holds them."""
        return [] if self._frozen else sorted(set().union(*self.adapter.token_ids.values()))

    def has(self, name: str) -> bool:
        return self.names.get(name) in self.adapter.keys and self.names[name] not in self._unused

    def value(self, name: str, rows: slice, read_base: Callable[[slice], Tensor]) -> Tensor:
        """A slice of dim 0 of one of `root`'s parameters, on the CPU. `read_base` gives it without the adapter."""
        adapter, module = self.adapter, self.names.get(name, "").removesuffix(".weight")
        value = adapter.read(self.names[name], rows) if self.has(name) else read_base(rows)
        if module in adapter.token_ids:
            positions = torch.tensor(adapter.token_ids[module], device="cpu") - (rows.start or 0)
            is_local = (positions >= 0) & (positions < len(value))
            value = value.to(torch.float32, copy=True)
            value[positions[is_local]] = adapter.read(f"{module}.token_rows")[is_local].float()
        return adapter.merged(module, value, rows) if module == self._merged else value

    def _check_shapes(self, in_model: Mapping[str, Shape], head: str) -> None:
        adapter = self.adapter
        for name in in_model:
            if is_adapter(name) and name not in adapter.keys:
                raise self._mismatch(f"has no tensor for {name}")
        for name, shape in adapter.shapes.items():
            module, _, kind = name.rpartition(".")
            if name in self._unused:
                continue
            if module == head and f"{head}.weight" not in in_model:
                continue  # PEFT also saves a tied head, as a copy of the embeddings.
            expected = in_model.get(name)
            if kind == "token_rows" and (matrix := in_model.get(f"{module}.weight")):
                ids = adapter.token_ids[module]
                if not 0 <= min(ids) <= max(ids) < matrix[0]:
                    raise self._mismatch(f"trains the token {max(ids)}, but its base model has {matrix[0]:,}")
                expected = (len(ids), matrix[1])
            if expected is None:
                raise self._mismatch(
                    f"has a tensor {adapter.keys[name]}, for which its base model has no place"
                )
            if shape != expected:
                raise self._mismatch(f"has {adapter.keys[name]} of shape {shape}, not {expected}")

    def _mismatch(self, what: str) -> UserError:
        return UserError(
            f"The adapter {self.adapter.label} {what}. Check its adapter_config.json, which names "
            f"{self.adapter.base[0]} as the base. An adapter that resizes the vocabulary, or adapts experts or "
            f"no text layer, cannot be loaded unmerged. {_MERGE_HINT}"
        )


TokenIndices = list[int] | dict[str, list[int]] | None
"""PEFT's `trainable_token_indices`. A list means the embeddings, and with them a tied head."""


def write_peft_adapter(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    layers: Mapping[str, nn.Module],
    token_indices: TokenIndices,
    weights: Weights,
) -> None:
    """All names are those of the transformers model.

    Args:
        tensors: every trained tensor, unsharded. Trained token rows are named `MODULE.token_rows`, and hold the
            rows' new values, not their change.
        layers: a LoRA layer for each of `target_modules`.
    """
    trained = {name: tensor.cpu().contiguous() for name, tensor in tensors}
    stored = {_peft_key(name): tensor for name, tensor in trained.items()}
    config = _new_config(layers)
    if isinstance(weights, AdaptedWeights):
        # The modules, ranks and alphas are still those of the adapter that the student began from.
        config = weights.adapter.config | {key: config[key] for key in ("lora_dropout", "inference_mode")}
        stored |= _frozen_tensors(weights.adapter, trained)
    source = Path(weights.label).expanduser()
    config["base_model_name_or_path"] = str(source.resolve()) if source.is_dir() else weights.label
    if revision := getattr(weights, "revision", None):
        config["revision"] = revision
    if token_indices:
        config["trainable_token_indices"] = token_indices
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    write_json(folder / "adapter_config.json", config)


def _peft_key(name: str) -> str:
    for suffix, peft_suffix in PEFT_SUFFIXES.items():
        if name.endswith(f".{suffix}"):
            return PEFT_PREFIX + name.removesuffix(suffix) + peft_suffix
    return PEFT_PREFIX + name


def _frozen_tensors(adapter: PeftAdapter, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PEFT may store the embeddings and the head with an adapter, and they replace the base model's."""
    frozen = {}
    for name in adapter.keys.keys() - trained.keys():
        module, _, kind = name.rpartition(".")
        key = adapter.keys[name]
        if f"{module}.token_rows" in trained:
            key = f"{PEFT_PREFIX}{module}.token_adapter.base_layer.{kind}"
        frozen[key] = adapter.read(name).clone()
    return frozen


def _new_config(layers: Mapping[str, nn.Module]) -> dict[str, Any]:
    first: Any = next(iter(layers.values()))
    rank = first.lora_a.out_features
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": lora_scaling(first) * rank,
        "lora_dropout": getattr(first.dropout, "p", 0.0),
        "target_modules": sorted(layers),
        "use_dora": hasattr(first, "magnitude"),
        "bias": "none",
        "inference_mode": True,
    }
    return config | ({"fan_in_fan_out": True} if is_transposed(first) else {})

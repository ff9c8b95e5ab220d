"""Writes a student's adapters as a PEFT adapter folder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from tt_ext.models.adapters import PEFT_PREFIX, PEFT_SUFFIXES, AdaptedWeights, PeftAdapter
from tt_ext.models.lora import lora_scaling
from tt_ext.models.quantize import is_transposed
from tt_ext.models.weights import Weights
from tt_ext.runtime.files import write_json

TokenIndices = list[int] | dict[str, list[int]] | None
"""PEFT's `trainable_token_indices`. A list means the embeddings, and with them a tied head."""


def write_peft_adapter(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    layers: Mapping[str, nn.Module],
    token_indices: TokenIndices,
    weights: Weights,
    target_modules: list[str] | None = None,
) -> None:
    """All names are those of the transformers model.

    Args:
        tensors: every trained tensor, unsharded. Trained token rows are named `MODULE.token_rows`, and hold the
            rows' new values, not their change.
        layers: the LoRA layers.
        target_modules: for a model in which the last part of those layers' names also matches other modules.
    """
    trained = {name: tensor.cpu().contiguous() for name, tensor in tensors}
    stored = {_peft_key(name): tensor for name, tensor in trained.items()}
    config = _new_config(layers) | ({"target_modules": target_modules} if target_modules else {})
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
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
        "use_dora": hasattr(first, "magnitude"),
        "bias": "none",
        "inference_mode": True,
    }
    return config | ({"fan_in_fan_out": True} if is_transposed(first) else {})

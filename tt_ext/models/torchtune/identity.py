"""The model settings that a checkpoint records, because its tensors compute something else if they change."""

import dataclasses
from typing import Any

from tt_ext.config import components
from tt_ext.config.schema import Component
from tt_ext.models.torchtune.architecture import Architecture

# Checkpoints store these keys, so they must never change.
_STORED_NAMES = {"sliding_windows": "sliding_window by layer"}
# The RoPE frequencies are left out, since their last bits vary by machine. `rope_parameters` defines them.
_NOT_IN_IDENTITY = (
    "max_positions",
    "attention_dropout",
    "rope_frequencies",
    "rope_attention_factor",
    "rope_parameters",
)
_HARMLESS_ARGUMENTS = ("max_seq_len", "attention_backend", "kernel_options")


def architecture_identity(architecture: Architecture) -> dict[str, Any]:
    fields = dataclasses.asdict(architecture) | architecture.rope_parameters
    return {
        f"config.json: {_STORED_NAMES.get(name, name)}": list(value) if type(value) is tuple else value
        for name, value in fields.items()
        if name not in _NOT_IN_IDENTITY
    }


def builder_identity(block: Component) -> dict[str, Any]:
    """For a torchtune builder: its arguments, with their defaults filled in."""
    arguments = dict(block)
    builder = arguments.pop("_component_")
    builder = arguments.pop("builder", builder)  # tt_ext.attention.device_aware wraps the real one.
    defaults: dict[str, Any] = {
        name: parameter.default
        for name, parameter in components.parameters("model", {"_component_": builder}).items()
        if isinstance(parameter.default, bool | int | float | str | None)
    }
    identity: dict[str, Any] = {"model._component_": builder.rpartition(".")[2]}
    for name, value in (defaults | arguments).items():
        if name not in _HARMLESS_ARGUMENTS and not name.endswith("dropout"):
            identity[f"model.{name}"] = sorted(value) if name == "lora_attn_modules" else value
    return identity

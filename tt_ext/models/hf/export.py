"""The trained student in its source checkpoint's own names and layout, and as a PEFT adapter."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tt_ext.config.blocks import ModelConfig
from tt_ext.data.samples import Tokenizer
from tt_ext.models.adapter_export import TokenIndices, write_peft_adapter
from tt_ext.models.export import ExportFolder, Named, exported_parameter, write_folders, write_shards
from tt_ext.models.export_config import export_dtype, write_model_config, write_tokenizer
from tt_ext.models.hf.architecture import embedding_and_head_names, is_tied, stays_fp32
from tt_ext.models.hf.checkpoint import Checkpoint
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import is_adapter, lora_modules
from tt_ext.models.quantize import full_parameter
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime import sharding
from tt_ext.runtime.files import copy_matching
from tt_ext.runtime.world import World

# A multimodal export keeps the source's other towers, and so needs their processors' settings.
_PROCESSOR_FILES = ("*processor_config.json",)


def export(
    student: CausalLM,
    checkpoint: Checkpoint,
    config: ModelConfig,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    output_dir: Path,
    world: World,
) -> list[Path]:
    model, weights = checkpoint.model, student.weights
    dtype = export_dtype(config, student.dtype, weights.stored_dtype)

    def write_final(folder: Path, named: Named) -> None:
        write_shards(folder, named)
        token_ids = write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)
        # A model that ties other tensors than its head, such as a bias, keeps its own setting.
        tied = is_tied(model) or getattr(model.config, "tie_word_embeddings", False)
        write_model_config(folder, weights.folder, dtype, tied, token_ids)
        copy_matching(weights.folder, _PROCESSOR_FILES, folder)

    def write_adapter(folder: Path, named: Named) -> None:
        layers = lora_modules(model)
        named = ((checkpoint.adapter_name(name), tensor) for name, tensor in named)
        # Full names, since a short one may also match a vision tower, or a layer of another role.
        write_peft_adapter(folder, named, layers, _token_indices(model), weights, sorted(layers))
        write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    folders = []
    if not (student.spec.has_adapters and config.save_adapter_weights_only):
        folders.append(ExportFolder("final", write_final, _stored_tensors(student, checkpoint, dtype, world)))
    if student.spec.has_adapters:
        folders.append(ExportFolder("adapter", write_adapter, _adapter_tensors(model)))
    return write_folders(output_dir, folders, world)


@torch.no_grad()
def _stored_tensors(student: CausalLM, checkpoint: Checkpoint, dtype: torch.dtype, world: World) -> Named:
    model = checkpoint.model
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if not is_adapter(name)}
    in_model = [name for name in state if name in checkpoint.sources]
    for source in dict.fromkeys(checkpoint.sources[name] for name in in_model):
        tensors = {name: _exported(student, name, dtype) for name in source.shapes}
        # Copies, because safetensors refuses tensors that share memory, as tied ones and split experts do.
        for name, tensor in checkpoint.to_stored(source, tensors).items():
            yield name, tensor.to("cpu", copy=True)
    head = f"{embedding_and_head_names(model)[1]}.weight"
    if head not in checkpoint.sources and not is_tied(model):  # An adapter has untied it.
        yield head, _exported(student, head, dtype)
    if world.is_main:
        yield from ((name, checkpoint.read_stored(name)) for name in checkpoint.unused(in_model))


def _exported(student: CausalLM, name: str, dtype: torch.dtype) -> Tensor:
    model = student.module
    owner_name, _, kind = name.rpartition(".")
    if (buffer := dict(model.get_submodule(owner_name).named_buffers(recurse=False)).get(kind)) is not None:
        return buffer
    dtype = torch.float32 if stays_fp32(model, name, dtype) else dtype
    parameter = model.get_parameter(name)
    # A checkpoint may store a tied tensor under each of its names, and all of them must be rounded alike.
    if not hasattr(model.get_submodule(owner_name), "lora_a"):
        name = next(first for first, other in model.named_parameters() if other is parameter)
    rows = [x for owner, x in _token_rows(model).items() if model.get_submodule(owner).weight is parameter]
    return exported_parameter(student, name, dtype, next(iter(rows), None))


def _adapter_tensors(model: Any) -> Named:
    """Trained token rows come whole, as PEFT stores them, and not as a difference."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.endswith("_rows.delta"):
            yield name, sharding.whole(parameter)
    for owner, rows in _token_rows(model).items():
        yield f"{owner}.token_rows", rows.trained_rows(full_parameter(model, f"{owner}.weight"))


def _token_rows(model: Any) -> dict[str, TokenRows]:
    """By the name of the module whose rows they change."""
    owners = zip(embedding_and_head_names(model), ("embedding_rows", "head_rows"), strict=True)
    return {owner: getattr(model, name) for owner, name in owners if hasattr(model, name)}


def _token_indices(model: Any) -> TokenIndices:
    ids = {owner: rows.ids.tolist() for owner, rows in _token_rows(model).items()}
    return ids if hasattr(model, "head_rows") else next(iter(ids.values()), None)

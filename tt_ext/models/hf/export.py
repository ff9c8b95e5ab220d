"""The trained student in its source checkpoint's own names and layout, and as a PEFT adapter."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tt_ext.config.schema import Config
from tt_ext.data.interface import Tokenizer
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.models.adapter_export import TokenIndices, write_peft_adapter
from tt_ext.models.export import ExportFolder, Named, report_rounding, write_folders, write_shards
from tt_ext.models.export_config import export_dtype, write_model_config, write_tokenizer
from tt_ext.models.hf.architecture import embedding_and_head_names, is_tied, stays_fp32
from tt_ext.models.hf.checkpoint import Checkpoint
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import MergeRounding, is_adapter, lora_modules, merged_parameter
from tt_ext.models.quantize import full_parameter
from tt_ext.models.token_rows import TokenRows
from tt_ext.utils.files import copy_matching

# A multimodal export keeps the source's other towers, and so needs their processors' settings.
_PROCESSOR_FILES = ("*processor_config.json",)


def export(
    student: CausalLM,
    checkpoint: Checkpoint,
    config: Config,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    output_dir: Path,
    world: World,
) -> list[Path]:
    model, weights = checkpoint.model, student.weights
    dtype, rounding = export_dtype(config, student.dtype), MergeRounding()

    def write_final(folder: Path, named: Named) -> None:
        write_shards(folder, named)
        token_ids = write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)
        # A model that ties other tensors than its head, such as a bias, keeps its own setting.
        tied = is_tied(model) or getattr(model.config, "tie_word_embeddings", False)
        write_model_config(folder, weights.folder, dtype, tied, token_ids)
        copy_matching(weights.folder, _PROCESSOR_FILES, folder)

    def write_adapter(folder: Path, named: Named) -> None:
        layers = lora_modules(model)
        # Full names, since a short one may also match a vision tower, or a layer of another role.
        write_peft_adapter(folder, named, layers, _token_indices(model), weights, sorted(layers))
        write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    folders = []
    if not (student.spec.has_adapters and config.save_adapter_weights_only):
        folders.append(
            ExportFolder("final", write_final, _stored_tensors(checkpoint, dtype, rounding, world))
        )
    if student.spec.has_adapters:
        folders.append(ExportFolder("adapter", write_adapter, _adapter_tensors(model)))
    written = write_folders(output_dir, folders, world)
    report_rounding(rounding, dtype, has_adapter_folder=True)
    return written


@torch.no_grad()
def _stored_tensors(
    checkpoint: Checkpoint, dtype: torch.dtype, rounding: MergeRounding, world: World
) -> Named:
    model = checkpoint.model
    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if not is_adapter(name)}
    in_model = [name for name in state if name in checkpoint.sources]
    for source in dict.fromkeys(checkpoint.sources[name] for name in in_model):
        tensors = {name: _merged(checkpoint, name, dtype, rounding) for name in source.shapes}
        # Copies, because safetensors refuses tensors that share memory, as tied ones and split experts do.
        for name, tensor in checkpoint.to_stored(source, tensors).items():
            yield name, tensor.to("cpu", copy=True)
    head = f"{embedding_and_head_names(model)[1]}.weight"
    if head not in checkpoint.sources and not is_tied(model):  # An adapter has untied it.
        yield head, _merged(checkpoint, head, dtype, rounding)
    if world.is_main:
        yield from ((name, checkpoint.weights.read(name).clone()) for name in checkpoint.unused(in_model))


def _merged(checkpoint: Checkpoint, name: str, dtype: torch.dtype, rounding: MergeRounding) -> Tensor:
    """Merged in fp32 and then cast. The live weights are never changed."""
    model = checkpoint.model
    owner_name, _, kind = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    if kind in dict(owner.named_buffers(recurse=False)):
        return owner.get_buffer(kind)
    tensor = full_parameter(model, name)
    if hasattr(owner, "lora_a"):
        merged = merged_parameter(owner, kind, tensor)
        rounding.add(tensor, merged, merged.to(dtype))
        return merged.to(dtype)
    for rows_owner, rows in _token_rows(model).items():
        if getattr(owner, kind) is model.get_submodule(rows_owner).weight:
            stored = tensor.to(dtype, copy=True)
            stored[rows.ids] = _trained_rows(rows, tensor).to(dtype)
            return stored
    keeps_dtype = not tensor.is_floating_point() or stays_fp32(model, name, dtype)
    return tensor if keeps_dtype else tensor.to(dtype)


def _adapter_tensors(model: Any) -> Named:
    """Trained token rows come whole, as PEFT stores them, and not as a difference."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.endswith("_rows.delta"):
            yield name, shards.whole(parameter)
    for owner, rows in _token_rows(model).items():
        yield f"{owner}.token_rows", _trained_rows(rows, full_parameter(model, f"{owner}.weight"))


def _token_rows(model: Any) -> dict[str, TokenRows]:
    """By the name of the module whose rows they change."""
    owners = zip(embedding_and_head_names(model), ("embedding_rows", "head_rows"), strict=True)
    return {owner: getattr(model, name) for owner, name in owners if hasattr(model, name)}


def _trained_rows(rows: TokenRows, matrix: Tensor) -> Tensor:
    return matrix[rows.ids].float() + shards.whole(rows.delta).T


def _token_indices(model: Any) -> TokenIndices:
    ids = {owner: rows.ids.tolist() for owner, rows in _token_rows(model).items()}
    return ids if hasattr(model, "head_rows") else next(iter(ids.values()), None)

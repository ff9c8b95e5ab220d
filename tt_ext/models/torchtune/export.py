"""final/, a Hugging Face model folder, and adapter/, a PEFT adapter."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchtune.modules import TiedLinear

from tt_ext.config.blocks import ModelConfig
from tt_ext.config.components import instantiate
from tt_ext.data.samples import Tokenizer
from tt_ext.models.adapter_export import TokenIndices, write_peft_adapter
from tt_ext.models.export import ExportFolder, write_folders, write_shards
from tt_ext.models.export_config import export_dtype, with_dtype, write_model_config, write_tokenizer
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import lora_modules
from tt_ext.models.torchtune import merging
from tt_ext.models.torchtune.architecture import FAMILIES
from tt_ext.models.torchtune.names import hf_module_name, hf_name
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.runtime.files import MANIFEST, read_json, write_json
from tt_ext.runtime.world import World

_EPOCH = "epoch_0"  # the folder that torchtune's checkpointers write


def export(
    student: CausalLM,
    config: ModelConfig,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    output_dir: Path,
    world: World,
) -> list[Path]:
    """Every rank calls it, and rank 0 writes. Returns the folders."""
    decoder: Any = student.module
    weights = student.weights
    dtype = export_dtype(config, student.dtype, weights.stored_dtype)
    if isinstance(weights, CheckpointerWeights) and not _is_hf_family(weights):
        write = partial(_write_through_checkpointer, weights, dtype)
        folder = ExportFolder(_EPOCH, write, merging.merged_tensors(student, False, dtype))
        return write_folders(Path(weights.block["output_dir"]), [folder], world)
    permuted = isinstance(weights, CheckpointerWeights) and weights.block["model_type"] != "QWEN2"

    def write_final(folder: Path, named: merging.NamedTensors) -> None:
        write_shards(folder, ((hf_name(name), tensor) for name, tensor in named))
        token_ids = write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)
        write_model_config(folder, weights.folder, dtype, isinstance(decoder.output, TiedLinear), token_ids)

    def write_adapter(folder: Path, named: merging.NamedTensors) -> None:
        layers = {hf_module_name(name): layer for name, layer in lora_modules(decoder).items()}
        renamed = ((hf_name(name), tensor) for name, tensor in named)
        write_peft_adapter(folder, renamed, layers, _token_indices(decoder), weights)
        write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    folders = []
    if not (student.spec.has_adapters and config.save_adapter_weights_only):
        source_has_head = weights.stored_name("output.weight") in weights.shapes
        merged = merging.merged_tensors(student, source_has_head, dtype)
        folders.append(ExportFolder("final", write_final, merging.in_hf_row_order(merged, decoder, permuted)))
    if student.spec.has_adapters:
        trained = merging.in_hf_row_order(merging.adapter_tensors(decoder), decoder, permuted)
        folders.append(ExportFolder("adapter", write_adapter, trained))
    return write_folders(output_dir, folders, world)


def _is_hf_family(weights: CheckpointerWeights) -> bool:
    file = weights.folder / "config.json"
    reads_hf = weights.block["_component_"].endswith(("FullModelHFCheckpointer", "VocabCheckedCheckpointer"))
    return reads_hf and file.is_file() and read_json(file).get("model_type") in FAMILIES


def _write_through_checkpointer(
    weights: CheckpointerWeights, dtype: torch.dtype, folder: Path, named: merging.NamedTensors
) -> None:
    """Only the checkpointer knows this format, so it writes the merged weights as a stock recipe would.

    It overwrites whatever is in its `output_dir`, so it gets an empty one.
    """
    merged = {name: x.cpu() for name, x in named}
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpointer = instantiate(weights.key, weights.block | {"output_dir": scratch})
        checkpointer.load_checkpoint()  # This is how it learns which file each tensor belongs in.
        checkpointer.save_checkpoint({"model": merged}, epoch=0)
        for path in list((Path(scratch) / _EPOCH).iterdir()):
            path.rename(folder / path.name)
    # It copies the source's files, of which the card describes another model, and the config another dtype.
    for name in ("README.md", MANIFEST):
        (folder / name).unlink(missing_ok=True)
    if (config_file := folder / "config.json").is_file():
        write_json(config_file, with_dtype(read_json(config_file), dtype))


def _token_indices(decoder: Any) -> TokenIndices:
    owners = {"embedding_rows": "embed_tokens", "head_rows": "lm_head"}
    ids = {
        owner: getattr(decoder, name).ids.tolist() for name, owner in owners.items() if hasattr(decoder, name)
    }
    return ids if "lm_head" in ids else ids.get("embed_tokens")

"""final/, a Hugging Face model folder, and adapter/, a PEFT adapter."""

from pathlib import Path
from typing import Any

from torchtune.modules import TiedLinear

from tt_ext.config.schema import Config
from tt_ext.data.interface import Tokenizer
from tt_ext.distributed.world import World
from tt_ext.models.adapter_export import TokenIndices, write_peft_adapter
from tt_ext.models.export import ExportFolder, report_rounding, write_folders, write_shards
from tt_ext.models.export_config import export_dtype, write_model_config, write_tokenizer
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import MergeRounding, lora_modules
from tt_ext.models.torchtune import merging
from tt_ext.models.torchtune.architecture import FAMILIES
from tt_ext.models.torchtune.names import hf_module_name, hf_name
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.utils.files import read_json


def export(
    student: CausalLM,
    config: Config,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    output_dir: Path,
    world: World,
) -> list[Path]:
    """Every rank calls it, and rank 0 writes. Returns the folders."""
    decoder: Any = student.module
    weights = student.weights
    dtype, rounding = export_dtype(config, student.dtype), MergeRounding()
    if isinstance(weights, CheckpointerWeights) and not _is_hf_family(weights):
        merged = merging.merged_tensors(decoder, False, dtype, rounding)
        folder = _export_through_checkpointer(merged, weights, world)
        report_rounding(rounding, dtype, has_adapter_folder=False)
        return [folder]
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
        merged = merging.merged_tensors(decoder, source_has_head, dtype, rounding)
        folders.append(ExportFolder("final", write_final, merging.in_hf_row_order(merged, decoder, permuted)))
    if student.spec.has_adapters:
        trained = merging.in_hf_row_order(merging.adapter_tensors(decoder), decoder, permuted)
        folders.append(ExportFolder("adapter", write_adapter, trained))
    written = write_folders(output_dir, folders, world)
    report_rounding(rounding, dtype, has_adapter_folder=True)
    return written


def _is_hf_family(weights: CheckpointerWeights) -> bool:
    file = weights.folder / "config.json"
    reads_hf = weights.block["_component_"].endswith(("FullModelHFCheckpointer", "VocabCheckedCheckpointer"))
    return reads_hf and file.is_file() and read_json(file).get("model_type") in FAMILIES


def _export_through_checkpointer(
    named: merging.NamedTensors, weights: CheckpointerWeights, world: World
) -> Path:
    """Only the checkpointer knows this format, so it writes the merged weights as a stock recipe would."""
    merged = {name: x.cpu() for name, x in named if world.is_main}
    world.on_main(lambda: weights.checkpointer.save_checkpoint({"model": merged}, epoch=0))
    return Path(weights.block["output_dir"]) / "epoch_0"


def _token_indices(decoder: Any) -> TokenIndices:
    owners = {"embedding_rows": "embed_tokens", "head_rows": "lm_head"}
    ids = {
        owner: getattr(decoder, name).ids.tolist() for name, owner in owners.items() if hasattr(decoder, name)
    }
    return ids if "lm_head" in ids else ids.get("embed_tokens")

"""final/, a Hugging Face model folder, and adapter/, a PEFT adapter."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torchtune.modules import TiedLinear

from tt_ext.config.schema import Config
from tt_ext.data.interface import Tokenizer
from tt_ext.distributed.shards import in_batches
from tt_ext.distributed.world import World
from tt_ext.models.adapter_export import TokenIndices, write_peft_adapter
from tt_ext.models.export_config import export_dtype, write_model_config, write_tokenizer
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import MergeRounding, lora_modules
from tt_ext.models.torchtune import merging
from tt_ext.models.torchtune.architecture import FAMILIES
from tt_ext.models.torchtune.names import hf_module_name, hf_name
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.utils.files import atomic_folder, read_json, write_json
from tt_ext.utils.logging import logger

_SHARD_BYTES = 2**30  # The size of one output file, which is the most that rank 0 holds in memory.
_HINT = "The last checkpoint is intact. Free some space, then add resume_from_checkpoint=True."
_MAX_ROUNDING = 0.1  # Warn if merging rounds away more than this fraction of the update.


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
        _report_rounding(rounding, dtype, has_adapter_folder=False)
        return [folder]
    permuted = isinstance(weights, CheckpointerWeights) and weights.block["model_type"] != "QWEN2"

    def write_final(folder: Path, named: merging.NamedTensors) -> None:
        _write_shards(folder, ((hf_name(name), tensor) for name, tensor in named))
        token_ids = write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)
        write_model_config(folder, weights.folder, dtype, isinstance(decoder.output, TiedLinear), token_ids)

    def write_adapter(folder: Path, named: merging.NamedTensors) -> None:
        layers = {hf_module_name(name): layer for name, layer in lora_modules(decoder).items()}
        renamed = ((hf_name(name), tensor) for name, tensor in named)
        write_peft_adapter(folder, renamed, layers, _token_indices(decoder), weights)
        write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    jobs: list[tuple[str, Callable[[Path, merging.NamedTensors], None], merging.NamedTensors]] = []
    if not (student.spec.has_adapters and config.save_adapter_weights_only):
        source_has_head = weights.stored_name("output.weight") in weights.shapes
        jobs.append(("final", write_final, merging.merged_tensors(decoder, source_has_head, dtype, rounding)))
    if student.spec.has_adapters:
        jobs.append(("adapter", write_adapter, merging.adapter_tensors(decoder)))
    for name, write, named in jobs:
        if world.is_main:
            with atomic_folder(output_dir / name, _HINT) as draft:
                write(draft, merging.in_hf_row_order(named, decoder, permuted))
        for _ in named:  # The other ranks only take part in the gathers.
            pass
        world.barrier()
    _report_rounding(rounding, dtype, has_adapter_folder=True)
    return [output_dir / name for name, _, _ in jobs]


def _report_rounding(rounding: MergeRounding, dtype: torch.dtype, has_adapter_folder: bool) -> None:
    if dtype != torch.float32 and rounding.lost_share > _MAX_ROUNDING:
        other_way = " Or serve adapter/ unmerged: it holds the whole update." if has_adapter_folder else ""
        logger.warning(
            f"merging the adapters into {str(dtype).removeprefix('torch.')} weights rounds away "
            f"{rounding.lost_share:.0%} of their update. To keep it, run the same command with "
            f"resume_from_checkpoint=True export_dtype=fp32, and load the result in fp32.{other_way}"
        )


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


def _write_shards(folder: Path, named: merging.NamedTensors) -> None:
    shards: list[list[str]] = []
    total = 0
    for batch in in_batches(named, _SHARD_BYTES):
        save_file(batch, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(batch))
        total += sum(tensor.nbytes for tensor in batch.values())
    count = len(shards)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        if count > 1
        else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file)
    if count > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json",
            {"metadata": {"total_size": total}, "weight_map": weight_map},
        )


def _token_indices(decoder: Any) -> TokenIndices:
    owners = {"embedding_rows": "embed_tokens", "head_rows": "lm_head"}
    ids = {
        owner: getattr(decoder, name).ids.tolist() for name, owner in owners.items() if hasattr(decoder, name)
    }
    return ids if "lm_head" in ids else ids.get("embed_tokens")

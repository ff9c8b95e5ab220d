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
from tt_ext.models.export_config import export_dtype, write_model_config, write_tokenizer
from tt_ext.models.interface import CausalLM
from tt_ext.models.torchtune import merging
from tt_ext.models.torchtune.architecture import FAMILIES
from tt_ext.models.torchtune.names import hf_module_name, hf_name
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.utils.files import atomic_folder, read_json, write_json
from tt_ext.utils.logging import logger

_SHARD_BYTES = 2**30  # All that rank 0 holds at once.
_HINT = "The last checkpoint is whole. Free some space, then add resume_from_checkpoint=True."
_PEFT_NAMES = {
    "lora_a.weight": "lora_A.weight",
    "lora_b.weight": "lora_B.weight",
    "magnitude": "lora_magnitude_vector",
    "token_rows": "token_adapter.trainable_tokens_delta",
}
_NOTABLE_ROUNDING = 0.1  # of the update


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
    dtype, rounding = export_dtype(config, student.dtype), merging.MergeRounding()
    if isinstance(weights, CheckpointerWeights) and not _is_hf_family(weights):
        merged = merging.merged_tensors(decoder, False, dtype, rounding)
        folder = _export_through_checkpointer(merged, weights, world)
        _report_rounding(rounding, dtype, has_adapter_folder=False)
        return [folder]
    permuted = isinstance(weights, CheckpointerWeights) and weights.block["model_type"] != "QWEN2"

    def write_final(folder: Path, named: merging.Named) -> None:
        _write_shards(folder, ((hf_name(name), tensor) for name, tensor in named))
        token_ids = write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)
        write_model_config(folder, weights.folder, dtype, isinstance(decoder.output, TiedLinear), token_ids)

    def write_adapter(folder: Path, named: merging.Named) -> None:
        peft = {_peft_name(name): tensor.cpu().contiguous() for name, tensor in named}
        save_file(peft, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        write_json(folder / "adapter_config.json", _adapter_config(student))
        write_tokenizer(folder, weights.folder, tokenizer, trained_on_chats)

    jobs: list[tuple[str, Callable[[Path, merging.Named], None], merging.Named]] = []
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


def _report_rounding(rounding: merging.MergeRounding, dtype: torch.dtype, has_adapter_folder: bool) -> None:
    if dtype != torch.float32 and rounding.lost_share > _NOTABLE_ROUNDING:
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


def _export_through_checkpointer(named: merging.Named, weights: CheckpointerWeights, world: World) -> Path:
    """Only the checkpointer knows this format, so it writes the merged weights as a stock recipe would."""
    merged = {name: x.cpu() for name, x in named if world.is_main}
    world.on_main(lambda: weights.checkpointer.save_checkpoint({"model": merged}, epoch=0))
    return Path(weights.block["output_dir"]) / "epoch_0"


def _write_shards(folder: Path, named: merging.Named) -> None:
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
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
        )


def _peft_name(name: str) -> str:
    ours = next(suffix for suffix in _PEFT_NAMES if name.endswith(suffix))
    return f"base_model.model.{hf_module_name(name.removesuffix('.' + ours))}.{_PEFT_NAMES[ours]}"


def _adapter_config(student: CausalLM) -> dict[str, Any]:
    modules = merging.adapted_modules(student.module)
    first: Any = next(iter(modules.values()))
    rank, source = first.lora_a.out_features, Path(student.weights.label).expanduser()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(source.resolve()) if source.is_dir() else student.weights.label,
        "r": rank,
        "lora_alpha": merging.lora_scale(first) * rank,
        "lora_dropout": getattr(first.dropout, "p", 0.0),
        "target_modules": sorted({hf_module_name(name).rpartition(".")[2] for name in modules}),
        "use_dora": hasattr(first, "magnitude"),
        "bias": "none",
        "inference_mode": True,
    }
    if revision := getattr(student.weights, "revision", None):
        config["revision"] = revision
    if (token_rows := getattr(student.module, "embedding_rows", None)) is not None:
        ids = token_rows.ids.tolist()
        # Given a list, PEFT changes the embeddings, and with them a tied head.
        has_head_rows = hasattr(student.module, "head_rows")
        config["trainable_token_indices"] = {"embed_tokens": ids, "lm_head": ids} if has_head_rows else ids
    return config

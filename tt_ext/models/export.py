"""Writes final/ and adapter/ from tensors that all ranks gather one at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from tt_ext.distributed.shards import in_batches
from tt_ext.distributed.world import World
from tt_ext.models.lora import MergeRounding
from tt_ext.utils.files import atomic_folder, write_json
from tt_ext.utils.logging import logger

Named = Iterator[tuple[str, Tensor]]

_SHARD_BYTES = 2**30  # All that rank 0 holds at once.
_HINT = "The last checkpoint is whole. Free some space, then add resume_from_checkpoint=True."
_NOTABLE_ROUNDING = 0.1  # of the update


class ExportFolder(NamedTuple):
    name: str
    write: Callable[[Path, Named], None]
    tensors: Named


def write_folders(output_dir: Path, folders: Sequence[ExportFolder], world: World) -> list[Path]:
    """Every rank calls it, and rank 0 writes."""
    for name, write, tensors in folders:
        if world.is_main:
            with atomic_folder(output_dir / name, _HINT) as draft:
                write(draft, tensors)
        for _ in tensors:  # The other ranks only take part in the gathers.
            pass
        world.barrier()
    return [output_dir / folder.name for folder in folders]


def write_shards(folder: Path, named: Named) -> None:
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


def report_rounding(rounding: MergeRounding, dtype: torch.dtype, has_adapter_folder: bool) -> None:
    if dtype != torch.float32 and rounding.lost_share > _NOTABLE_ROUNDING:
        other_way = " Or serve adapter/ unmerged: it holds the whole update." if has_adapter_folder else ""
        logger.warning(
            f"merging the adapters into {str(dtype).removeprefix('torch.')} weights rounds away "
            f"{rounding.lost_share:.0%} of their update. To keep it, run the same command with "
            f"resume_from_checkpoint=True export_dtype=fp32, and load the result in fp32.{other_way}"
        )

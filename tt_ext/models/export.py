"""Writes final/ and adapter/ from tensors that all ranks gather one at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import merged_parameter
from tt_ext.models.quantize import full_parameter
from tt_ext.models.rounding import round_stochastically, without_dither
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime.device import is_finite
from tt_ext.runtime.files import atomic_folder, write_json
from tt_ext.runtime.sharding import in_batches
from tt_ext.runtime.world import World

Named = Iterator[tuple[str, Tensor]]

_SHARD_BYTES = 2**30  # All that rank 0 holds at once.
_HINT = "The last checkpoint is whole. Free some space, then add resume_from_checkpoint=True."


class ExportFolder(NamedTuple):
    name: str
    write: Callable[[Path, Named], None]
    tensors: Named


@torch.no_grad()
def exported_parameter(
    student: CausalLM, name: str, dtype: torch.dtype, token_rows: TokenRows | None
) -> Tensor:
    """One whole parameter in `dtype`, with its adapter or its token rows merged in. This is a collective.

    What training changed is rounded stochastically, and the rest is cast. The live weights are only read.
    """
    root, (owner_name, _, kind) = student.module, name.rpartition(".")
    owner, tensor = root.get_submodule(owner_name), full_parameter(root, name)
    if not tensor.is_floating_point():
        return tensor
    if hasattr(owner, "lora_a"):
        # In fp32, the last bit of a matrix product depends on the device and on its number of threads.
        stored = round_stochastically(merged_parameter(owner, kind, tensor, torch.float64), dtype, name)
    elif root.get_parameter(name).requires_grad and dtype == student.dtype:
        stored = tensor.to(dtype)  # What the run computed with. See `dither_master_weights`.
    elif root.get_parameter(name).requires_grad:
        stored = round_stochastically(without_dither(student, name, tensor), dtype, name)
    else:
        stored = tensor.to(dtype, copy=token_rows is not None)
        if token_rows is not None:
            stored[token_rows.ids] = round_stochastically(token_rows.trained_rows(tensor), dtype, name)
    if dtype == torch.float16 and not is_finite(stored):
        raise UserError(
            f"{name} is too large for fp16, so the model is not exported. The last checkpoint is whole: "
            "add resume_from_checkpoint=True export_dtype=bf16."
        )
    return stored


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

"""The student's weights as files that vLLM loads: a LoRA adapter where that is exact, or else the merged model."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from tt_ext.errors import UserError, first_line
from tt_ext.models import export
from tt_ext.models.adapters import PEFT_PREFIX
from tt_ext.models.backbone import NamedTensors
from tt_ext.models.interface import CausalLM
from tt_ext.models.lora import lora_modules, lora_scaling
from tt_ext.models.quantize import full_parameter, quantizer_of
from tt_ext.models.rounding import round_stochastically
from tt_ext.runtime import files, sharding
from tt_ext.runtime.world import World

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what `--max-lora-rank` takes
_FACTORS = (".lora_a.weight", ".lora_b.weight")
# vLLM leaves out an adapter's other layers in many models, and does not say so.
_ADAPTED_BY_VLLM = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class NotWritten(UserError):
    """The disk has refused the weights."""


def why_merged(student: CausalLM) -> str | None:
    """None if vLLM, with the student's checkpoint and its adapter, computes what the student does."""
    backbone = student.backbone
    layers, began_from = lora_modules(student.module), backbone.settings.adapter
    names = [backbone.checkpoint.final_name(f"{name}.weight") or "" for name in layers]
    is_quantized = backbone.settings.quantize or any(
        quantizer_of(layer, "weight") or sharding.is_nf4(layer.get_parameter("weight"))
        for layer in layers.values()
    )
    # The rows are added when the model loads, and only then is it known whether `train_tokens=auto` finds any.
    has_token_rows = backbone.token_rows() or (isinstance(ids := student.spec.train_tokens, list) and ids)
    reasons = {
        "all weights are trained": not layers,
        "the student is trained through its rounding": student.config.qat.scheme,
        "the base model is quantized": is_quantized,
        "vLLM has no DoRA": any(hasattr(layer, "magnitude") for layer in layers.values()),
        "rows of the embeddings are trained too": has_token_rows,
        "the adapter replaces tensors of the base model": not all(
            name.endswith(_FACTORS)
            for name in (*student.trainable(), *(began_from.keys if began_from else ()))
        ),
        "LoRA is on layers that vLLM may not adapt": any(
            "expert" in name or name.removesuffix(".weight").rpartition(".")[2] not in _ADAPTED_BY_VLLM
            for name in names
        ),
        "the adapter's layers differ in rank": len(set(map(_rank_of, layers.values()))) > 1,
        "the rank is above vLLM's limit": layers and adapter_rank(student) > LORA_RANKS[-1],
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def adapter_rank(student: CausalLM) -> int:
    return _rank_of(next(iter(lora_modules(student.module).values())))


def _rank_of(layer: nn.Module) -> int:
    return layer.get_parameter("lora_a.weight").shape[0]


def checksums(student: CausalLM) -> list[int]:
    """Of this rank's trained tensors. They tell if the weights have changed, whatever has changed them."""
    shards = (sharding.local(parameter).contiguous() for parameter in student.trainable().values())
    return torch.stack([shard.view(torch.int32).sum() for shard in shards]).tolist()


def write_weights(
    student: CausalLM, folder: Path, as_adapter: bool, dtype: torch.dtype, unties_head: bool, world: World
) -> None:
    """Every rank calls it, and rank 0 writes. It first removes the earlier weights, which are `folder`'s siblings."""
    failure = None
    with torch.no_grad(), student.running():
        tensors = _adapter_tensors(student, dtype) if as_adapter else _merged_tensors(student, dtype, world)
        if unties_head and not as_adapter and student.backbone.is_tied():
            tensors = _with_head(student, tensors)
        if world.is_main:
            try:
                files.check_claim(folder)
                remove_weights(folder.parent)
                folder.mkdir(parents=True)
                _write_adapter(folder, tensors, student) if as_adapter else export.write_shards(
                    folder, tensors
                )
                _make_readable(folder)
            except (OSError, SafetensorError) as error:
                failure = f"Cannot write the weights for vLLM in {folder.parent}: {first_line(error)}."
                remove_weights(folder.parent)
        for _ in tensors:  # The other ranks only take part in the gathers.
            pass
    if failure := world.gather(failure)[0]:
        raise NotWritten(f"{failure} Free some space.")


def remove_weights(folder: Path) -> None:
    with suppress(files.FolderLost):  # They are then the new owner's.
        files.check_claim(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _merged_tensors(student: CausalLM, dtype: torch.dtype, world: World) -> NamedTensors:
    """In the server's dtype, since its own cast would round a small update away."""
    if not student.config.qat.scheme:
        return export.merged_tensors(student.backbone, dtype, world)

    def rounded(name: str, dtype: torch.dtype) -> Tensor:
        """Inside `running`, a parameter holds its adapter and its token rows already."""
        tensor = full_parameter(student.module, name)
        if dtype == student.dtype or tensor.dtype != torch.float32:
            return tensor.to(dtype, copy=True)
        return round_stochastically(tensor, dtype, name).clone()

    return student.backbone.checkpoint.final_tensors(rounded, dtype, world)


def _with_head(student: CausalLM, tensors: NamedTensors) -> NamedTensors:
    backbone = student.backbone
    embedding, head = (
        backbone.checkpoint.final_name(f"{name}.weight")
        for name in (backbone.embedding_name, backbone.head_name)
    )
    for name, tensor in tensors:
        if name != head:
            yield name, tensor
        if name == embedding:
            yield str(head), tensor.clone()


def _adapter_tensors(student: CausalLM, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, which vLLM maps to its own. B holds the scaling, as it may differ by layer."""
    checkpoint = student.backbone.checkpoint
    for name, layer in lora_modules(student.module).items():
        module = str(checkpoint.final_name(f"{name}.weight")).removesuffix(".weight")
        a, b = (sharding.whole(student.module.get_parameter(name + ending)) for ending in _FACTORS)
        named = zip((name + ending for ending in _FACTORS), (a, b * lora_scaling(layer)), strict=True)
        factors = checkpoint.peft_tensors(named)
        for letter, (_, factor) in zip("AB", factors, strict=True):
            yield f"{PEFT_PREFIX}{module}.lora_{letter}.weight", factor.to(dtype)


def _write_adapter(folder: Path, tensors: NamedTensors, student: CausalLM) -> None:
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    rank, targets = adapter_rank(student), sorted({name.split(".")[-3] for name in stored})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(files.to_json(config))


def _make_readable(folder: Path) -> None:
    """safetensors makes its files private, and the server may run as another user. The umask decides."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.iterdir():
        with suppress(OSError):  # Some mounts have fixed modes.
            file.chmod(mode)

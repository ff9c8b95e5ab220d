"""What a student exports under `qat.scheme`, and any student as a GGUF file. Every rank calls these, and rank 0 writes.

| scheme | final/ | final.gguf |
| --- | --- | --- |
| q4_0, q8_0 | the rounded values, in fp32, since no half precision holds them | if the family has a writer here |
| w4a16, nvfp4 | a compressed-tensors checkpoint | no |
"""

import shlex
import tempfile
from pathlib import Path

import torch

from tt_ext.compression.compressed import CompressedCheckpoint
from tt_ext.compression.formats import Quantized
from tt_ext.compression.gguf.architecture import ARCHITECTURES, FAMILIES
from tt_ext.compression.gguf.writer import GgufModel
from tt_ext.compression.schemes import GGUF_SCHEMES, Layout, layout_of, stored_tensors
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models import export
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import files
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

GGUF_FILE = "final.gguf"
DEFAULT_GGUF_SCHEME = "q8_0"  # for a student that has not learned to live with 4 bits
_HINT = (
    "The checkpoint is whole. Free some space, then try again: for a run, with resume_from_checkpoint=True."
)


def check_export(
    student: CausalLM, tokenizer: Tokenizer, trained_on_chats: bool, to_gguf: bool = False
) -> None:
    """Refuses what could not be exported, without a weight. With `to_gguf`, only a GGUF file is wanted."""
    scheme, label = student.config.qat.scheme, student.weights.label
    if scheme is None and not to_gguf:
        return
    if not export.exports_hf_folder(student.backbone):
        raise UserError(
            f"{label} is in a format that only torchtune's checkpointer writes, so it cannot be exported quantized. "
            "Use a Hugging Face checkpoint, with model._component_=tt_ext.models.from_pretrained."
        )
    if to_gguf and scheme not in (None, *GGUF_SCHEMES):
        raise UserError(
            f"A GGUF file cannot hold {scheme}. Name a folder for --to, or round to another grid than the student "
            "was trained for: qat.scheme=q8_0"
        )
    layout = _layout(student)
    has_file = layout.scheme in GGUF_SCHEMES and _has_gguf_writer(student)
    if student.spec.has_adapters and student.config.save_adapter_weights_only and not (to_gguf or has_file):
        raise UserError(
            f"An adapter lacks the rounding of qat.scheme={scheme}, so the run would not export the model that it "
            "trains. Set save_adapter_weights_only=False."
        )
    if to_gguf and not _has_gguf_writer(student):
        raise UserError(
            f"tt_ext writes GGUF for {FAMILIES}, and {label} is none of them. Export a folder, with --to DIR "
            f"qat.scheme={layout.scheme}. Then, {_converter_advice(Path('DIR'), layout)}"
        )
    if (
        not to_gguf
        and export.export_dtype(student.config, layout.plain_dtype, layout.plain_dtype) != layout.plain_dtype
    ):
        raise UserError(
            f"export_dtype={student.config.export_dtype} would change the values that qat.scheme={scheme} stores. "
            "Set export_dtype=null."
        )
    if layout.scheme not in GGUF_SCHEMES:
        return
    if not _has_gguf_writer(student):
        if student.config.qat.calibration_tokens:
            raise UserError(
                f"tt_ext writes GGUF only for {FAMILIES}. For {label}, llama-quantize must find the scales again, "
                "and it cannot find calibrated ones. Set qat.calibration_tokens=0."
            )
        logger.info(
            f"tt_ext writes GGUF only for {FAMILIES}. For {label}, it will give the commands that do."
        )
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = _gguf_model(student, tokenizer, trained_on_chats, Path(scratch))
    if window := model.architecture.ignored_window():
        logger.info(
            f"llama.cpp has no sliding window for {label}, so the file's context is {window:,} tokens."
        )


def export_student(
    student: CausalLM, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
) -> list[Path]:
    """`CausalLM.export`, in the scheme's formats if it has one. Returns the folders."""
    if student.config.qat.scheme is None:
        return student.export(output_dir, tokenizer, trained_on_chats, world)
    layout = _layout(student)
    stored = stored_tensors(student.backbone, layout, world)
    if layout.scheme in GGUF_SCHEMES:
        values = ((name, x.dequantize() if isinstance(x, Quantized) else x) for name, x in stored)
        final = export.FinalWeights(values, layout.plain_dtype)
    else:
        checkpoint = CompressedCheckpoint(layout.layers)
        final = export.FinalWeights(checkpoint.tensors(stored), layout.plain_dtype, checkpoint.add_config)
    return export.export(
        student.backbone, student.config, tokenizer, trained_on_chats, output_dir, world, final
    )


def export_run(
    student: CausalLM, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
) -> list[Path]:
    """All that a finished run exports: the folders, and then any GGUF file."""
    exported = export_student(student, output_dir, tokenizer, trained_on_chats, world)
    if student.config.qat.scheme in GGUF_SCHEMES and _has_gguf_writer(student):
        export_gguf(student, output_dir / GGUF_FILE, tokenizer, trained_on_chats, world)
        return [*exported, output_dir / GGUF_FILE]
    if world.is_main:
        advise_converter(student, output_dir / "final")
    return exported


def export_gguf(
    student: CausalLM,
    target: Path,
    tokenizer: Tokenizer,
    trained_on_chats: bool,
    world: World,
    listed: bool = True,
) -> None:
    """`listed` is as for `files.atomic_file`."""
    layout = _layout(student)
    stored = stored_tensors(student.backbone, layout, world)
    if world.is_main:
        with files.atomic_file(target, _HINT, listed) as file:
            _gguf_model(student, tokenizer, trained_on_chats, file.parent).write(file, stored, layout.scheme)
    for _ in stored:  # The other ranks only take part in the gathers.
        pass
    world.barrier()


def advise_converter(student: CausalLM, folder: Path) -> None:
    """For a folder that is trained for GGUF, of a family that has no writer here."""
    is_for_gguf = student.config.qat.scheme in GGUF_SCHEMES and (folder / "config.json").is_file()
    if is_for_gguf and not _has_gguf_writer(student):
        logger.info(f"For a GGUF file with the trained values, {_converter_advice(folder, _layout(student))}")


def exported_bytes(student: CausalLM) -> int:
    """An upper bound on the disk that a run's final/ and GGUF file take."""
    config, count = student.config, student.spec.num_params
    has_final = not (student.spec.has_adapters and config.save_adapter_weights_only)
    if config.qat.scheme in GGUF_SCHEMES:  # The file takes twice its size while it is written.
        return count * 4 * has_final + 2 * count * 34 // 32
    return (
        count * has_final * (2 if config.qat.scheme else export.export_dtype(config, student.dtype).itemsize)
    )


def _converter_advice(folder: Path, layout: Layout) -> str:
    """Rounding the rounded values finds the same scales and codes, if they stay in fp32 and get the same types."""
    source = shlex.quote(str(folder))
    return (
        "in a clone of llama.cpp:\n"
        f"  python convert_hf_to_gguf.py {source} --outtype f32 --outfile student-f32.gguf\n"
        "  llama-quantize --pure --token-embedding-type q8_0 --output-tensor-type q8_0 "
        f"student-f32.gguf student.gguf {layout.scheme.upper()}"
    )


def _layout(student: CausalLM) -> Layout:
    qat = student.config.qat
    return layout_of(student.backbone, qat.scheme or DEFAULT_GGUF_SCHEME, qat.group_size)  # type: ignore[arg-type]


def _has_gguf_writer(student: CausalLM) -> bool:
    return files.read_json(student.weights.folder / "config.json").get("model_type") in ARCHITECTURES


def _gguf_model(student: CausalLM, tokenizer: Tokenizer, trained_on_chats: bool, scratch: Path) -> GgufModel:
    """From the very files that final/ gets, so that both have the same template and end tokens."""
    export.write_all_but_weights(scratch, student.backbone, tokenizer, trained_on_chats, torch.float32)
    return GgufModel(scratch, student.weights.label)

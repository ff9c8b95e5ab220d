"""Is `output_dir` free to use, and is there room for what the run will write and download?"""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from huggingface_hub import constants

from tt_ext.checkpoint.output_dir import EXPORTS, has_model, holds_something
from tt_ext.compression.export import exported_bytes
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.models.weights import HFWeights
from tt_ext.report import own_files
from tt_ext.report.metrics import MetricsFile
from tt_ext.runtime.console import size_in_words
from tt_ext.runtime.logging import logger

_COPIES = 3  # in a checkpoint: the weights, and Adam's two moments
_WRITTEN = ("run.json", "metrics.jsonl", "report.html", "evaluation.json", *EXPORTS)


def check_disk(
    folder: Path, resuming: bool, num_checkpoints: int, models: Mapping[str, CausalLM], uses_vllm: bool
) -> None:
    """vLLM reads the student's weights from a copy in the folder."""
    model, checkpoint = bytes_written(models["student"])
    check_space(
        folder, model + checkpoint * (not resuming), model * (1 + uses_vllm) + checkpoint * num_checkpoints
    )
    check_downloads(models.values())


def bytes_written(student: CausalLM) -> tuple[int, int]:
    """For its exports, and for each checkpoint."""
    trained = sum(p.numel() * p.element_size() for p in student.trainable().values())
    return trained * student.spec.has_adapters + exported_bytes(student), _COPIES * trained


def check_space(folder: Path, needed: int, wanted: int) -> None:
    """`needed` is the least that the run can end with, and `wanted` the most that it holds at one time."""
    free = _free(folder)
    sizes = f"{size_in_words(wanted)} in {folder}, where {size_in_words(free)} is free"
    if free < needed:
        raise UserError(f"The model and its checkpoints need {sizes}. Free some space, or change output_dir.")
    if free < wanted:
        logger.warning(f"the run may write {sizes}. Free some space, or lower keep_last_n_checkpoints.")
    else:
        logger.info(f"Disk: the run writes up to {sizes}.")


def check_downloads(models: Iterable[CausalLM]) -> None:
    absent = [m for m in models if isinstance(m.weights, HFWeights) and not m.weights.is_downloaded]
    needed = sum(
        2 * model.spec.num_params for model in absent
    )  # Hub weights are nearly always in half precision.
    cache = Path(constants.HF_HUB_CACHE)
    if needed > (free := _free(cache)):
        raise UserError(
            f"The weights to download take about {size_in_words(needed)}, but {cache} has {size_in_words(free)} "
            "free. Free some space, or point HF_HOME at a larger disk."
        )


def _free(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def check_is_free(folder: Path, resuming: bool) -> None:
    has_checkpoint = any(folder.glob("checkpoints/step_*"))
    if not (own_files.is_ours(folder / "run.json") or any(folder.glob("checkpoints/*step_*/*.distcp"))):
        taken = [*(folder / name for name in _WRITTEN), *folder.glob("checkpoints/step_*")]
        if names := [str(path.relative_to(folder)) for path in taken if holds_something(path)]:
            raise UserError(
                f"{folder} holds no run to resume, but a run would replace its {', '.join(names[:5])}. "
                "Move what is yours, or choose another output_dir."
            )
    if resuming and has_model(folder) and not has_checkpoint:
        raise UserError(
            f"{folder} holds a finished model but no checkpoint to resume from. Choose another output_dir."
        )
    if not resuming and (
        has_checkpoint or has_model(folder) or any(line["step"] for line in MetricsFile(folder).read())
    ):
        raise UserError(
            f"{folder} holds an earlier run. Add resume_from_checkpoint=True to continue it, "
            "or choose another output_dir."
        )

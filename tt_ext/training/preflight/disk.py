"""Is there room for what a run will write?"""

import shutil
from pathlib import Path

from huggingface_hub import constants

from tt_ext.errors import UserError
from tt_ext.models.torchtune.export import export_dtype
from tt_ext.models.weights import HFWeights
from tt_ext.training.setup import Pair
from tt_ext.utils.console import size_in_words
from tt_ext.utils.logging import logger

_COPIES = 3  # in a checkpoint: the weights, and Adam's two moments


def check_disk(pair: Pair) -> None:
    config, student = pair.config, pair.student
    trained = sum(p.numel() * p.element_size() for p in student.trained().values())
    model = trained * student.has_adapters
    if not (student.has_adapters and config.save_adapter_weights_only):
        model += student.size * export_dtype(student).itemsize
    folder, checkpoint = Path(config.output_dir).expanduser(), _COPIES * trained
    # A new checkpoint is whole before an old one goes.
    wanted = model + checkpoint * ((config.keep_last_n_checkpoints or 1) + 1)
    free = _free(folder)
    sizes = f"{size_in_words(wanted)} in {folder}, where {size_in_words(free)} is free"
    if free < model + checkpoint * (not config.resume_from_checkpoint):
        raise UserError(f"The model and its checkpoints need {sizes}. Free some space, or change output_dir.")
    if free < wanted:
        logger.warning(f"the run may write {sizes}. Free some space, or lower keep_last_n_checkpoints.")
    else:
        logger.info(f"Disk: the run writes up to {sizes}.")
    _check_downloads(pair)


def _check_downloads(pair: Pair) -> None:
    absent = [
        m for m in pair.models.values() if isinstance(m.weights, HFWeights) and not m.weights.is_downloaded
    ]
    needed = sum(2 * model.size for model in absent)  # Hub weights are nearly always in half precision.
    cache = Path(constants.HF_HUB_CACHE)
    if needed > (free := _free(cache)):
        raise UserError(
            f"The weights to download take about {size_in_words(needed)}, but {cache} has {size_in_words(free)} "
            "free. Free some space, or point HF_HOME at a larger disk."
        )


def _free(folder: Path) -> int:
    folder = folder.absolute()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free

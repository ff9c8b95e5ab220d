"""The objective on given batches, with no gradient."""

import math
from collections.abc import Callable, Iterable

import torch

from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.samples import Document
from tt_ext.training.step import Engine
from tt_ext.utils.console import progress
from tt_ext.utils.execution_mode import ExecutionMode, safe_mode


def mean_losses(
    engine: Engine,
    batches: Callable[[], Iterable[list[Document]]],
    mode: ExecutionMode,
    description: str,
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """Per supervised token, over all ranks. None if `should_stop`, which all ranks must answer alike, says so."""
    world, ratio = engine.world, engine.pair.config.kd_ratio
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    with engine.pair.student.evaluating():
        for documents in progress(description, iterable=batches(), leave=False, delay=2):
            if should_stop():
                return None
            world.watchdog.progress(description.lower())
            totals[:2] += engine.terms(Batch.of(documents, world.device), mode, (0.0, 0.0)).sums
            totals[2] += supervised_count(documents)
    class_sum, kd_sum, tokens = world.sum(totals).tolist()
    if not math.isfinite(class_sum + kd_sum) and mode != safe_mode(mode):
        return mean_losses(engine, batches, safe_mode(mode), description, should_stop)
    return {
        "loss": ((1 - ratio) * class_sum + ratio * kd_sum) / tokens,
        "class_loss": class_sum / tokens,
        "kd_loss": kd_sum / tokens,
    }

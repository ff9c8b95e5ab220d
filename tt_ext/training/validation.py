"""The loss on given batches, with no gradient."""

import math
from collections.abc import Callable, Iterable

import torch

from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.samples import Document
from tt_ext.losses.objective import LossWeights
from tt_ext.training.setup import Run
from tt_ext.training.step import compute_loss
from tt_ext.utils.console import progress
from tt_ext.utils.execution_mode import ExecutionMode, safe_mode


def mean_losses(
    run: Run,
    batches: Callable[[], Iterable[list[Document]]],
    mode: ExecutionMode,
    description: str,
    should_stop: Callable[[], bool] = lambda: False,
) -> dict[str, float] | None:
    """The mean losses per supervised token, over all ranks.

    Returns None once `should_stop` returns True, which it must do on all ranks at the same time.
    A result that is not finite is computed again in the safe mode, which is why `batches` is a function.
    """
    world, ratio = run.world, run.config.kd_ratio
    totals = torch.zeros(3, dtype=torch.float64, device=world.device)
    with run.student.evaluating():
        for documents in progress(description, iterable=batches(), leave=False, delay=2):
            if should_stop():
                return None
            world.watchdog.progress(description.lower())
            terms = compute_loss(run, Batch.of(documents, world.device), mode, LossWeights(0.0, 0.0)).terms
            totals[0] += terms["class_loss"]
            totals[1] += terms["kd_loss"]
            totals[2] += supervised_count(documents)
    class_sum, kd_sum, tokens = world.sum(totals).tolist()
    if not math.isfinite(class_sum + kd_sum) and mode != safe_mode(mode):
        return mean_losses(run, batches, safe_mode(mode), description, should_stop)
    sums = {"class_loss": class_sum, "kd_loss": kd_sum}
    sums = {"loss": LossWeights(class_loss=1 - ratio, kd_loss=ratio).total(sums), **sums}
    return {name: total / tokens for name, total in sums.items()}

"""Which checkpoint of a run `best`, `last` or a number stands for."""

from typing import Any

from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.errors import UserError
from tt_ext.report.metrics import MetricsFile
from tt_ext.report.outcome import Criterion, best_validation, since_baseline


def checkpoint_step(
    step: str | int | None, checkpoints: Checkpoints, record: dict[str, Any], key: str = "--step"
) -> int:
    """It only reads the disk, so it is no collective.

    Args:
        step: None is the step that the run exported, or else its newest.
        record: the run's run.json, or empty if that is lost.
        key: the setting that gave `step`, for messages.
    """
    steps, number = checkpoints.steps(), None
    if not steps:
        raise UserError(f"{checkpoints.folder} holds no checkpoint yet.")
    if step is None and record.get("format_version", 0) > 2 and record["exported_step"] in steps:
        number = record["exported_step"]
    elif step in (None, "last"):
        number = steps[-1]
    elif step == "best":
        # A run that is still going, or was killed, has recorded no outcome.
        lines = [x for x in MetricsFile(checkpoints.folder.parent).read() if "val_loss" in x]
        best = best_validation(
            [x for x in since_baseline(lines) if x["step"] in steps], Criterion.of_run(record)
        )
        number = record.get("outcome", {}).get("best_step") or (best["step"] if best else None)
        if not number:
            raise UserError(
                f"No checkpoint of this run has a validation loss, so none is best. Set {key} to last."
            )
    elif str(step).isdecimal():
        number = int(str(step))
    if number not in steps:
        raise UserError(f"{key} is {step}, but the choices are best, last, {', '.join(map(str, steps))}.")
    return int(number)

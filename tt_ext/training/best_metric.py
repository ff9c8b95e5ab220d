"""`metric_for_best_model` and `early_stopping_patience`, as far as the trainer knows of them.

A loss term comes from validation itself. A metric of the student's answers comes from answers/, as an `AnswerMetric`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tt_ext.config.schema import Config
from tt_ext.errors import UserError
from tt_ext.report.metrics import Line
from tt_ext.report.outcome import Criterion
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.training.run import Run

LOSS_TERM = re.compile(r"(class_|kd_|router_)?loss(/[\w-]+)?")


class AnswerMetric(Protocol):
    name: str
    greater_is_better: bool
    settings: dict[str, Any]  # Its values from before a change of these cannot be compared with later ones.

    def score(self, run: Run, mode: ExecutionMode, is_signalled: Callable[[], bool]) -> float | None:
        """Of the weights that the student holds. Every rank calls it, and gets the same result or `UserError`.

        None if it applies to no row, or once `is_signalled`, which asks only this rank.
        """


def metric_name(config: Config) -> str | None:
    """Without its prefix. As in transformers, early stopping goes by the loss unless a metric is named."""
    name = config.metric_for_best_model or (config.early_stopping_patience and "loss") or None
    return name if name is None or "." in name else re.sub(r"^(val|eval)_", "", name)


def check_best_metric(config: Config) -> None:
    if (name := metric_name(config)) is None:
        if config.greater_is_better is not None:
            raise UserError(
                "greater_is_better has no effect without metric_for_best_model. Set both or neither."
            )
        return
    key = "metric_for_best_model" if config.metric_for_best_model else "early_stopping_patience"
    if config.val_data is None:
        raise UserError(f"{key} needs held-out data. Set val_data to a file, or to a fraction such as 0.05.")
    if config.run_val_every_n_steps is None:
        raise UserError(f"{key} needs validations to compare. Set run_val_every_n_steps.")
    if re.match(r"kd_loss\b", name) and not config.has_teacher:
        raise UserError(f"{key} is {name}, but teacher is null. Use loss.")


def criterion_of(config: Config, metric: AnswerMetric | None) -> Criterion | None:
    if (name := metric_name(config)) is None:
        return None
    greater_is_better = config.greater_is_better
    if greater_is_better is None:
        greater_is_better = metric is not None and metric.greater_is_better
    return Criterion(
        f"val_{metric.name if metric else name}", greater_is_better, metric.settings if metric else None
    )


def check_applies(criterion: Criterion, line: Line) -> None:
    """`line` is the first validation, so no training is lost."""
    name = criterion.name.removeprefix("val_")
    if LOSS_TERM.fullmatch(name):
        if criterion.name not in line:
            terms = ", ".join(key.removeprefix("val_") for key in line if "loss" in key)
            raise UserError(f"metric_for_best_model is {name}, but this validation data gives only {terms}.")
    elif line.get(criterion.name) is None:
        raise UserError(
            f"metric_for_best_model is {name}, which applies to no held-out row. Check that the rows have what it "
            "compares with, such as a reference answer, or choose another metric."
        )


def validations_since_best(criterion: Criterion, validations: Sequence[Line]) -> int:
    """As transformers counts them: the one before training is left out, and a tie is no improvement."""
    costs = [criterion.cost(line) for line in validations if line["step"] > 0]
    return len(costs) - 1 - costs.index(min(costs)) if costs else 0


def planning_notes(config: Config) -> list[str]:
    """What the planner's hours leave out."""
    notes = []
    if (name := metric_name(config)) and not LOSS_TERM.fullmatch(name):
        notes.append(
            "The answers that metric_for_best_model needs are not counted. Each validation generates up to "
            f"{config.generate.max_new_tokens:,} tokens for each held-out prompt."
        )
    if config.early_stopping_patience:
        notes.append("The run is taken to make all of its steps, though it may stop early.")
    return notes

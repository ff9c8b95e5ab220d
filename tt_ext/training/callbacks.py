"""The user's own code, which `distill` calls after each step and each validation."""

from collections.abc import Sequence
from typing import Any

from tt_ext.errors import UserError, first_line
from tt_ext.report.metrics import Line
from tt_ext.runtime.world import World

_EVENTS = ("on_step", "on_validation")


class StopTraining(Exception):
    """Raise it in a callback to end the run after this step, with its validation, checkpoint and export."""


class Callback:
    """Any object with one of these methods will do. They are called on rank 0 only."""

    def on_step(self, metrics: dict[str, Any]) -> None:
        """`metrics` is the step's line of metrics.jsonl, with `step`, `loss`, `lr` and more."""

    def on_validation(self, metrics: dict[str, Any]) -> None:
        """`metrics` is the validation's line, with `step`, `val_loss` and more. Step 0 is before training."""


def check_callbacks(callbacks: Any) -> None:
    if not isinstance(callbacks, list | tuple):
        raise UserError("callbacks must be a list. Write callbacks=[MyCallback()].")
    for callback in callbacks:
        if isinstance(callback, type):
            raise UserError(f"callbacks has a class. Give an object of it: {callback.__name__}().")
        if not any(callable(getattr(callback, event, None)) for event in _EVENTS):
            raise UserError(
                f"callbacks has a {type(callback).__name__}, which has neither an on_step nor an on_validation "
                "method. Give it one that takes the metrics."
            )


class Callbacks:
    """Only takes note of what they raise, since all ranks must stop together, and save first."""

    def __init__(self, callbacks: Sequence[Any], world: World) -> None:
        self._callbacks, self._world = list(callbacks) if world.is_main else [], world
        self.wants_stop = False
        self.error: UserError | None = None

    def call(self, event: str, line: Line) -> None:
        for callback in self._callbacks:
            if self.error is not None or (method := getattr(callback, event, None)) is None:
                continue
            try:
                with self._world.watchdog.paused():  # It may wait in a debugger.
                    method(dict(line))
            except StopTraining:
                self.wants_stop = True
            except (Exception, SystemExit) as error:
                self.error = UserError(
                    f"{type(callback).__name__}.{event} raised {type(error).__name__}: {first_line(error)}."
                )
                self.error.__cause__ = error

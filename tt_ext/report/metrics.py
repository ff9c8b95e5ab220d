"""Where a run's figures go: metrics.jsonl, the loggers and the progress bar. Only rank 0 writes.

metrics.jsonl has one line of strict JSON for each step and each validation.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from omegaconf import OmegaConf

from tt_ext.config import components
from tt_ext.config.blocks import TrainingConfig
from tt_ext.config.loading import escaped
from tt_ext.config.secrets import REMOVED, any_spelling_of, without_credentials
from tt_ext.errors import first_line
from tt_ext.report.trackers import TRACKERS, tracker_names
from tt_ext.runtime import files
from tt_ext.runtime.console import progress
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

Line = dict[str, Any]

_NUMBERS = (
    "loss",
    "grad_norm",
    "lr",
    "tokens",
    "seconds",
    "tokens_per_second",
    "peak_memory_gib",
    "tflops",
    "mfu",
    "completion_length",
    "stop_rate",
    "aligned",
)


class MetricsFile:
    """The metrics are worth less than the run, so neither a damaged line nor a full disk raises here."""

    def __init__(self, output_dir: Path) -> None:
        self.path = output_dir / "metrics.jsonl"
        self._unwritten: list[Line] = []
        self._intact_size: int | None = None  # The file's size before a write that failed partway.

    def read(self) -> list[Line]:
        lines, damaged = self._parse()
        if damaged:
            logger.warning(f"{self._describe(damaged)} Left out.")
        return lines

    def truncate(self, step: int) -> list[Line]:
        """Keeps the lines up to and including a step. Damaged lines move to a file of their own."""
        lines, damaged = self._parse()
        files.check_claim(self.path)
        kept = [line for line in lines + self._unwritten if line["step"] <= step]
        with files.writing(self.path, "Free some space, then add resume_from_checkpoint=True."):
            if damaged:
                aside = self.path.with_name(f"{self.path.name}.damaged")
                with aside.open("ab") as file:
                    file.writelines(text + b"\n" for text in damaged.values())
                logger.warning(f"{self._describe(damaged)} Moved to {aside}.")
            files.write_text(self.path, _as_text(kept))
        self._unwritten, self._intact_size = [], None
        return kept

    def append(self, line: Line) -> None:
        self._unwritten.append(line)
        self._flush()

    def sync(self) -> None:
        self._flush()
        try:
            files.sync(self.path)
        except OSError as error:
            logger.warning(f"cannot flush {self.path} to the disk: {first_line(error)}.")

    def close(self) -> None:
        self._flush()
        if self._unwritten:
            first, last = self._unwritten[0]["step"], self._unwritten[-1]["step"]
            logger.warning(
                f"the metrics of steps {first} to {last} are lost: {self.path} could not be written."
            )

    def _flush(self) -> None:
        if not self._unwritten:
            return
        files.check_claim(self.path)
        is_retry = self._intact_size is not None
        try:
            if self._intact_size is None:
                self._intact_size = self.path.stat().st_size if self.path.exists() else 0
            with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                if is_retry:
                    file.truncate(self._intact_size)
                file.write(_as_text(self._unwritten))
        except OSError as error:
            if self._intact_size is not None:
                with suppress(OSError):  # So that a reader meets no half line in the meantime.
                    os.truncate(self.path, self._intact_size)
            if not is_retry:
                logger.warning(
                    f"cannot write {self.path}: {first_line(error)}. Training goes on, and the lines wait in memory. "
                    "Free some space before the next checkpoint."
                )
        else:
            self._unwritten, self._intact_size = [], None

    def _parse(self) -> tuple[list[Line], dict[int, bytes]]:
        """The whole lines, and the damaged ones by line number."""
        lines, damaged = [], {}
        for number, text in enumerate(self.path.read_bytes().split(b"\n") if self.path.is_file() else (), 1):
            if line := _parse_line(text):
                lines.append(line)
            elif text.strip():
                damaged[number] = text
        return lines, damaged

    def _describe(self, damaged: dict[int, bytes]) -> str:
        return f"{self.path} has {len(damaged)} damaged line(s), the first at line {min(damaged)}."


def _parse_line(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    if not isinstance(line, dict) or not isinstance(line.get("step"), int):
        return None
    numbers = [value for name, value in line.items() if name in _NUMBERS or name.endswith("_loss")]
    return line if all(isinstance(value, int | float | None) for value in numbers) else None


def _as_text(lines: list[Line]) -> str:
    return "".join(files.to_json(line) + "\n" for line in lines)


# Beside the progress bar.
_SHOWN = {
    "loss": "loss {:.4f}",
    "tflops": "{:.3g} TFLOP/s",
    "mfu": "MFU {:.0%}",
    "completion_length": "length {:.0f}",
    "stop_rate": "{:.0%} stop",
}


class MetricsLogger:
    def __init__(
        self,
        config: TrainingConfig,
        output_dir: Path,
        world: World,
        step: int,
        total_steps: int,
        tracker_id: str = "",
    ) -> None:
        self.config, self.is_writer, self.file = config, world.is_main, MetricsFile(output_dir)
        # With no checkpoint, a step-0 validation may be that of another config.
        kept = world.on_main(lambda: [x for x in self.file.truncate(step or -1) if "val_loss" in x])
        self.validations: list[Line] = kept
        self._loggers: dict[str, Any] = {}  # by what messages call them
        self._failed: set[str] = set()
        self._shown: dict[str, str] = {}
        self._paused = world.watchdog.paused
        if self.is_writer and config.metric_logger is not None:
            with self._ignoring_errors_of("metric_logger"):
                self._loggers["metric_logger"] = components.instantiate("metric_logger", config.metric_logger)
                self._loggers["metric_logger"].log_config(OmegaConf.create(escaped(config.stored)))
        for name in tracker_names(config.report_to) if self.is_writer else ():
            with self._paused(), self._ignoring_errors_of(name):
                self._loggers[name] = TRACKERS[name](output_dir, tracker_id, step, config.stored)
        self.bar = progress(
            "Distilling" if config.has_teacher else "Training", total=total_steps, initial=step, unit="step"
        )

    def __enter__(self) -> "MetricsLogger":
        return self

    def __exit__(self, _kind: object, _error: object, _traceback: TracebackType | None) -> None:
        self.bar.close()
        self.file.close()
        for name, each in self._loggers.items():
            with self._paused(), self._ignoring_errors_of(name):  # It may have much left to upload.
                each.close()

    def step(self, line: Line) -> None:
        self._write(line, to_logger=line["step"] % self.config.log_every_n_steps == 0)
        # An off-policy step leaves the figures of the last on-policy one in view.
        self._shown |= {
            key: text.format(line[key]) for key, text in _SHOWN.items() if line.get(key) is not None
        }
        self.bar.set_postfix_str(", ".join(self._shown.values()), refresh=False)
        self.bar.update()

    def validation(self, line: Line, shown: str = "val_loss") -> None:
        """`shown` is a figure to print beside the loss."""
        self.validations.append(line)
        self._write(line, to_logger=True)
        value = None if shown == "val_loss" else line.get(shown)
        beside = "" if value is None else f", {shown.removeprefix('val_')} {value:.4f}"
        logger.info(f"Step {line['step']}: validation loss {line['val_loss']:.4f}{beside}")

    def has_validation(self, step: int) -> bool:
        return bool(self.validations) and self.validations[-1]["step"] == step

    def sync(self) -> None:
        """Flushes the metrics to disk. Call it before saving, so that a checkpoint is never ahead of them."""
        if self.is_writer:
            self.file.sync()

    def _write(self, line: Line, to_logger: bool) -> None:
        if self.is_writer:
            self.file.append(line)
        for name, each in self._loggers.items() if to_logger else ():
            numbers = {k: float(v) for k, v in line.items() if k != "step" and isinstance(v, int | float)}
            with self._ignoring_errors_of(name):
                each.log_dict(numbers, step=line["step"])

    @contextmanager
    def _ignoring_errors_of(self, name: str) -> Iterator[None]:
        """A logging service may be down for a while, so the logger is called again at the next step."""
        try:
            yield
        except (Exception, SystemExit) as error:
            is_unbuilt = name == "metric_logger" and name not in self._loggers
            if is_unbuilt and isinstance(error.__cause__ or error, ImportError | TypeError):
                raise  # A missing package or a wrong argument: better to stop now than to run with no logger.
            if name not in self._failed:
                cause = without_credentials(first_line(error))
                cause = any_spelling_of([os.environ.get("WANDB_API_KEY", "")]).sub(REMOVED, cause)
                logger.warning(
                    f"{name} failed ({type(error).__name__}: {cause}). "
                    f"Training goes on, and {self.file.path} has every figure. Further failures are not shown."
                )
            self._failed.add(name)

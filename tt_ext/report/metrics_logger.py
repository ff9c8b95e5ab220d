"""Where a run's figures go: metrics.jsonl, torchtune's logger and the progress bar. Only rank 0 writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any

from omegaconf import OmegaConf

from tt_ext.config import components
from tt_ext.config.loading import escaped
from tt_ext.config.schema import Config
from tt_ext.config.secrets import without_credentials, without_secrets
from tt_ext.errors import first_line
from tt_ext.report.metrics import Line, MetricsFile
from tt_ext.runtime.console import progress
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

# Beside the progress bar.
_SHOWN = {
    "loss": "loss {:.4f}",
    "tflops": "{:.3g} TFLOP/s",
    "mfu": "MFU {:.0%}",
    "completion_length": "length {:.0f}",
    "stop_rate": "{:.0%} stop",
}


class MetricsLogger:
    def __init__(self, config: Config, output_dir: Path, world: World, step: int, total_steps: int) -> None:
        self.config, self.is_writer, self.file = config, world.is_main, MetricsFile(output_dir)
        # With no checkpoint, a step-0 validation may be that of another config.
        kept = world.on_main(lambda: [x for x in self.file.truncate(step or -1) if "val_loss" in x])
        self.validations: list[Line] = kept
        self.logger: Any = None
        self._logger_has_failed = False
        self._shown: dict[str, str] = {}
        if self.is_writer and config.metric_logger is not None:
            with self._ignoring_logger_errors():
                self.logger = components.instantiate("metric_logger", config.metric_logger)
                self.logger.log_config(OmegaConf.create(escaped(without_secrets(config))))
        self.bar = progress(
            "Distilling" if config.has_teacher else "Training", total=total_steps, initial=step, unit="step"
        )

    def __enter__(self) -> "MetricsLogger":
        return self

    def __exit__(self, _kind: object, _error: object, _traceback: TracebackType | None) -> None:
        self.bar.close()
        self.file.close()
        if self.logger is not None:
            with self._ignoring_logger_errors():
                self.logger.close()

    def step(self, line: Line) -> None:
        self._write(line, to_logger=line["step"] % self.config.log_every_n_steps == 0)
        # An off-policy step leaves the figures of the last on-policy one in view.
        self._shown |= {
            key: text.format(line[key]) for key, text in _SHOWN.items() if line.get(key) is not None
        }
        self.bar.set_postfix_str(", ".join(self._shown.values()), refresh=False)
        self.bar.update()

    def validation(self, line: Line) -> None:
        self.validations.append(line)
        self._write(line, to_logger=True)
        logger.info(f"Step {line['step']}: validation loss {line['val_loss']:.4f}")

    def has_validation(self, step: int) -> bool:
        return bool(self.validations) and self.validations[-1]["step"] == step

    def sync(self) -> None:
        """Flushes the metrics to disk. Call it before saving, so that a checkpoint is never ahead of them."""
        if self.is_writer:
            self.file.sync()

    def _write(self, line: Line, to_logger: bool) -> None:
        if self.is_writer:
            self.file.append(line)
        if self.logger is not None and to_logger:
            numbers = {k: float(v) for k, v in line.items() if k != "step" and isinstance(v, int | float)}
            with self._ignoring_logger_errors():
                self.logger.log_dict(numbers, step=line["step"])

    @contextmanager
    def _ignoring_logger_errors(self) -> Iterator[None]:
        """A logging service may be down for a while, so the logger is called again at the next step."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if self.logger is None and isinstance(error.__cause__ or error, ImportError | TypeError):
                raise  # A missing package or a wrong argument: better to stop now than to run with no logger.
            if not self._logger_has_failed:
                logger.warning(
                    f"metric_logger failed ({type(error).__name__}: {without_credentials(first_line(error))}). "
                    f"Training goes on, and {self.file.path} has every figure. Further failures are not shown."
                )
            self._logger_has_failed = True

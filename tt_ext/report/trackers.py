"""`report_to`: Weights & Biases and TensorBoard, with the methods of torchtune's metric loggers."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from tt_ext.config.secrets import without_prompts
from tt_ext.errors import UserError

_PATIENCE_SECONDS = 120.0


def tracker_names(report_to: str | list[Any] | None) -> list[str]:
    names = [report_to] if isinstance(report_to, str) else report_to or []
    return [name for name in dict.fromkeys(names) if name != "none"]


def check_installed(report_to: str | list[Any] | None) -> None:
    for name in tracker_names(report_to):
        # A folder that the library has left in the working folder would pass for a namespace package.
        if (spec := importlib.util.find_spec(name)) is None or spec.origin is None:
            raise UserError(
                f"report_to has {name}, which is not installed. Run `pip install {name}`, or set "
                "report_to=none: metrics.jsonl is written anyway."
            )


class WandB:
    """wandb's own variables, such as WANDB_PROJECT and WANDB_MODE, apply."""

    def __init__(self, folder: Path, run_id: str, step: int, config: dict[str, Any]) -> None:
        import wandb

        # By default wandb also sends the command line, the console, the script and the git remote. Those may hold
        # a key or the data.
        settings = wandb.Settings(
            console="off", save_code=False, disable_code=True, disable_git=True, x_disable_meta=True
        )
        # By default it waits without end for a login and for its last upload, and the export would wait too.
        settings.login_timeout = settings.finish_timeout = _PATIENCE_SECONDS
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or "tt_ext",
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            id=os.environ.get("WANDB_RUN_ID") or run_id,
            dir=os.environ.get("WANDB_DIR") or folder,
            resume="allow",
            reinit="create_new",  # A run that the caller has open stays as it is.
            settings=settings,
        )
        self._run.config.update(without_prompts(config), allow_val_change=True)
        # wandb drops a step of its own that it has seen, as it has those between a checkpoint and a crash.
        self._run.define_metric("*", step_metric="step")

    def log_dict(self, numbers: Mapping[str, float], step: int) -> None:
        self._run.log({**numbers, "step": step})

    def close(self) -> None:
        self._run.finish()


class TensorBoard:
    def __init__(self, folder: Path, run_id: str, step: int, config: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # The purge hides the steps that an earlier start made after the checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1 if step else 0)
        self._writer.add_text("config", f"```\n{yaml.safe_dump(without_prompts(config))}```", step)

    def log_dict(self, numbers: Mapping[str, float], step: int) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # A kill must not lose steps that a checkpoint has.

    def close(self) -> None:
        self._writer.close()


TRACKERS = {"wandb": WandB, "tensorboard": TensorBoard}

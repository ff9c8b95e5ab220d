"""The optimizer, its schedule and clipping."""

import math
import warnings
from typing import Any

from tt_ext.compat.pytorch import multiply_
from tt_ext.config import components
from tt_ext.config.schema import Config
from tt_ext.guard.gradients import local_gradients
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.swaps.optimizers import Skipping


class Optimizing:
    def __init__(self, config: Config, student: Model, total_steps: int) -> None:
        self.parameters = list(student.trained().values())
        self.optimizer = components.instantiate("optimizer", config.optimizer, self.parameters)
        if isinstance(self.optimizer, Skipping):
            self.optimizer.is_guarding = False  # The recipe's own guard has judged the step.
        self.max_norm = float(config.clip_grad_norm or math.inf)
        self.scheduler: Any = None
        if config.lr_scheduler is not None:
            accepted = (
                components.parameters("lr_scheduler", config.lr_scheduler).keys() - config.lr_scheduler.keys()
            )
            extra = {"num_training_steps": total_steps} if "num_training_steps" in accepted else {}
            self.scheduler = components.instantiate(
                "lr_scheduler", config.lr_scheduler, self.optimizer, **extra
            )

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def update(self, grad_norm: float) -> None:
        if grad_norm > self.max_norm and (gradients := local_gradients(self.parameters)):
            multiply_(gradients, self.max_norm / (grad_norm + 1e-6))
        self.optimizer.step()

    def advance(self, steps: int = 1) -> None:
        """Skipped steps count too, so the rate is a function of the step, and a resume needs no saved state."""
        self.optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*before `optimizer.step\\(\\)`")
            for _ in range(steps if self.scheduler else 0):
                self.scheduler.step()

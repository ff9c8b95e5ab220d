"""The optimizer with its learning rate schedule and gradient clipping."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from tt_ext.config import components
from tt_ext.config.blocks import TrainingConfig
from tt_ext.config.schema import Component
from tt_ext.errors import UserError
from tt_ext.guard.health import local_gradients
from tt_ext.runtime import sharding
from tt_ext.runtime.logging import logger
from tt_ext.runtime.torch_internals import multiply_
from tt_ext.stock.optimizers import Skipping

_WARMUP_ARGUMENTS = ("num_warmup_steps", "warmup_steps")


def cosine_with_warmup(
    optimizer: Optimizer,
    num_training_steps: int,
    warmup_ratio: float = 0.05,
    min_lr_ratio: float = 0.1,
    num_warmup_steps: int | None = None,
    last_epoch: int = -1,
) -> LambdaLR:
    """A linear warm-up, and then half a cosine. Unlike torchtune's, it gives no step a rate of zero.

    Args:
        warmup_ratio: the share of the run in which the rate rises.
        min_lr_ratio: the rate at the end, as a share of `optimizer.lr`.
        num_warmup_steps: replaces `warmup_ratio`.
    """
    for name, ratio in {"warmup_ratio": warmup_ratio, "min_lr_ratio": min_lr_ratio}.items():
        if not 0 <= ratio <= 1:
            raise UserError(f"lr_scheduler.{name} is {ratio}, but it must be from 0 to 1.")
    warmup = round(warmup_ratio * num_training_steps) if num_warmup_steps is None else num_warmup_steps
    if warmup < 0:
        raise UserError(f"lr_scheduler.num_warmup_steps is {warmup}, but it must be at least 0.")

    def factor(steps_done: int) -> float:
        if steps_done < warmup:
            return (steps_done + 1) / (warmup + 1)
        progress = min(1.0, (steps_done - warmup) / max(1, num_training_steps - warmup))
        return min_lr_ratio + (1 - min_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor, last_epoch)


class ScheduledOptimizer:
    def __init__(
        self,
        config: TrainingConfig,
        parameters: Iterable[nn.Parameter],
        total_steps: int,
        fits_warmup: bool = True,
        own_rates: Sequence[tuple[Tensor, float]] = (),
    ) -> None:
        """`own_rates` are parameters that take a multiple of the learning rate."""
        self.parameters, self.own_rates = list(parameters), own_rates
        self.optimizer = components.instantiate("optimizer", config.optimizer, self.parameters)
        if isinstance(self.optimizer, Skipping):
            self.optimizer.is_guarding = False  # The recipe's own guard judges each step.
        self.max_norm = float(config.clip_grad_norm or math.inf)
        self.scheduler: Any = None
        if (block := config.lr_scheduler) is not None:
            unset = components.parameters("lr_scheduler", block).keys() - block.keys()
            extra = {"num_training_steps": total_steps} if "num_training_steps" in unset else {}
            if fits_warmup:
                extra |= _fitted_warmup(block, block.get("num_training_steps", total_steps))
            self.scheduler = components.instantiate("lr_scheduler", block, self.optimizer, **extra)

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def update(self, grad_norm: float, lr_factor: float = 1.0) -> None:
        """Clips and steps. `grad_norm` is the global norm, which the step has computed already."""
        if grad_norm > self.max_norm and (gradients := local_gradients(self.parameters)):
            multiply_(gradients, self.max_norm / (grad_norm + 1e-6))
        groups = self.optimizer.param_groups if lr_factor != 1 else []
        scheduled = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * lr_factor  # torchao's is a tensor, and must stay one.
        before = [sharding.local(parameter).clone() for parameter, _ in self.own_rates]
        self.optimizer.step()
        # Their update is stretched. A parameter group would change the layout of the optimizer's stored state.
        for start, (parameter, factor) in zip(before, self.own_rates, strict=True):
            sharding.local(parameter).lerp_(start, 1 - factor)
        # Some schedulers compute the next rate from this one.
        for group, lr in zip(groups, scheduled, strict=True):
            group["lr"] = lr

    def advance(self, steps: int = 1) -> None:
        """Clears the gradients and steps the scheduler, also after a skipped step.

        The learning rate thus depends on the step alone, and a resume needs no scheduler state.
        """
        self.optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*before `optimizer.step\\(\\)`")
            for _ in range(steps if self.scheduler else 0):
                self.scheduler.step()


def _fitted_warmup(block: Component, total_steps: int) -> dict[str, int]:
    """A run that is all warm-up never reaches its learning rate."""
    for name in _WARMUP_ARGUMENTS:
        if isinstance(steps := block.get(name), int | float) and steps >= total_steps:
            logger.info(
                f"lr_scheduler.{name} is {steps:,}, but the run has {total_steps:,} steps, so it warms up for "
                f"{total_steps // 10:,}."
            )
            return {name: total_steps // 10}
    return {}

"""Optimizers for stock recipes that skip a step whose gradients are non-finite or spike."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tt_ext.config import components
from tt_ext.errors import UserError
from tt_ext.guard.health import SpikeDetector, StepMetrics, local_gradients, squared_norm
from tt_ext.runtime.logging import logger
from tt_ext.runtime.torch_internals import is_in_backward

_SPIKE_WINDOW = 128
# After this many consecutive spikes the higher norm is accepted as normal, or the run would stall.
_MAX_CONSECUTIVE_SPIKES = 5


class Skipping:
    """A mixin, to be listed before the optimizer class. It adds nothing to the state dict."""

    param_groups: list[dict[str, Any]]

    def __init__(
        self,
        params: Iterable[Any],
        *args: Any,
        spike_factor: float | None = 10.0,
        max_skipped_steps: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, *args, **kwargs)  # type: ignore[call-arg]
        self.window, self.max_skipped_steps = SpikeDetector(_SPIKE_WINDOW, spike_factor), max_skipped_steps
        self.steps_seen = self.skipped_steps = self._consecutive_spikes = 0
        self.is_guarding = True

    def step(self, closure: Any = None) -> Any:
        if is_in_backward():
            raise UserError(
                "optimizer_in_bwd updates each weight during the backward pass, so no whole step can be skipped. "
                "Set optimizer_in_bwd: False, or use the plain optimizer."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        if not self.is_guarding or self._is_healthy():
            super().step()  # type: ignore[misc]
        return loss

    def _is_healthy(self) -> bool:
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        squares = squared_norm(local_gradients(parameters), parameters[0].device)
        if dist.is_initialized():
            dist.all_reduce(squares)
        metrics = StepMetrics(0.0, {}, squares.sqrt().item(), 1)
        fault = self.window.judge(metrics)
        self.steps_seen += 1
        self._consecutive_spikes = self._consecutive_spikes + 1 if fault == "gradient spike" else 0
        if fault is None or self._consecutive_spikes > _MAX_CONSECUTIVE_SPIKES:
            self.window.accept(metrics)
            return True
        self.skipped_steps += 1
        logger.warning(
            f"optimizer step {self.steps_seen} is skipped: {fault} (norm {metrics.grad_norm:.4g})."
        )
        if self.skipped_steps > self.max_skipped_steps:
            raise UserError(
                f"More than optimizer.max_skipped_steps={self.max_skipped_steps} steps have been skipped. "
                "Lower optimizer.lr, or raise that limit. `tune run tt_ext/kd_distributed` names the cause."
            )
        return False


class AdamW(Skipping, torch.optim.AdamW):  # type: ignore[misc]
    """`torch.optim.AdamW` that skips non-finite and spiking steps, on all ranks together.

    It also takes `spike_factor` (None skips only non-finite steps) and `max_skipped_steps`.
    """


def guarded(params: Iterable[Any], optimizer: str, **arguments: Any) -> torch.optim.Optimizer:
    """Builds the optimizer at the dotted path `optimizer`, and makes it skip bad steps as `AdamW` does."""
    optimizer_class = components.resolve("optimizer", {"_component_": optimizer})
    if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)):
        raise UserError(
            f"optimizer.optimizer is '{optimizer}', but it must name a torch.optim.Optimizer class."
        )
    return type(optimizer_class.__name__, (Skipping, optimizer_class), {})(params, **arguments)

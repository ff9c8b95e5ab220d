"""Loss scaling for fp16. Unlike torch's scaler it runs an overflowed step again, so no batch is lost."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tt_ext.guard.health import StepMetrics

_HIGHEST = 2.0**16
_GROW_AFTER = 1000  # steps with no overflow


@dataclass
class LossScaler:
    scale: float = _HIGHEST
    calm_steps: int = 0

    def run(self, attempt: Callable[[float], StepMetrics]) -> StepMetrics:
        """Lowers the scale until the gradient is finite. If no scale helps, that is a real fault."""
        scale = self.scale
        while True:
            metrics = attempt(scale)
            if math.isfinite(metrics.grad_norm) or not math.isfinite(metrics.loss) or scale == 1:
                break
            scale = max(1.0, scale / 4)
        if math.isfinite(metrics.grad_norm):
            self.calm_steps = self.calm_steps + 1 if scale == self.scale else 0
            self.scale = scale
            if self.calm_steps >= _GROW_AFTER:
                self.scale, self.calm_steps = min(_HIGHEST, 2 * scale), 0
        return metrics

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
    steps_without_overflow: int = 0

    def to_json(self) -> dict[str, float]:
        return {"scale": self.scale, "calm_steps": self.steps_without_overflow}

    @classmethod
    def from_json(cls, record: dict[str, float]) -> "LossScaler":
        return cls(record["scale"], int(record["calm_steps"]))

    def run(self, attempt: Callable[[float], StepMetrics]) -> StepMetrics:
        """Lowers the scale until the gradient is finite. If no scale helps, that is a real fault."""
        scale = self.scale
        while True:
            metrics = attempt(scale)
            if math.isfinite(metrics.grad_norm) or not math.isfinite(metrics.loss) or scale == 1:
                break
            scale = max(1.0, scale / 4)
        if math.isfinite(metrics.grad_norm):
            self.steps_without_overflow = self.steps_without_overflow + 1 if scale == self.scale else 0
            self.scale = scale
            if self.steps_without_overflow >= _GROW_AFTER:
                self.scale, self.steps_without_overflow = min(_HIGHEST, 2 * scale), 0
        return metrics

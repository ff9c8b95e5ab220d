"""Is a step healthy? Pure arithmetic on numbers that every rank has, so every rank gives the same answer."""

import math
import statistics
from collections import deque
from typing import Any, Literal, NamedTuple

Fault = Literal["non-finite loss", "non-finite gradient", "loss spike", "gradient spike"]

_OPENING = 8  # healthy steps to see before anything is called a spike
_LOSS_MARGIN = 0.5  # nats per token for each unit of spike_factor


class Measure(NamedTuple):
    """One pass over a step's batches, on all ranks."""

    loss: float
    class_loss: float
    kd_loss: float
    grad_norm: float
    tokens: int


class Window:
    """The recent healthy steps, and the run's first few.

    Against recent steps alone, new data after a stretch of easy data is a spike. But new data costs about
    what all data did at the start, so the limits never fall far below those that the opening steps set.
    """

    def __init__(self, size: int, factor: float | None) -> None:
        self.factor = factor
        self.recent: deque[Measure] = deque(maxlen=size)
        self.opening: list[Measure] = []

    def judge(self, measure: Measure) -> Fault | None:
        if not math.isfinite(measure.loss):
            return "non-finite loss"
        if not math.isfinite(measure.grad_norm):
            return "non-finite gradient"
        if self.factor is None or len(self.opening) < _OPENING:
            return None
        # A mean over few tokens is noisier, by the square root.
        slack = math.sqrt(max(1, statistics.median(m.tokens for m in self.recent) / measure.tokens))
        loss = self._usual("loss", opening_share=1)
        if measure.loss > loss + slack * max(self.factor * _LOSS_MARGIN, abs(loss) * self.factor / 5):
            return "loss spike"
        norm = self._usual("grad_norm", opening_share=0.5)
        return "gradient spike" if norm > 0 and measure.grad_norm > slack * self.factor * norm else None

    def accept(self, measure: Measure) -> None:
        self.recent.append(measure)
        if len(self.opening) < _OPENING:
            self.opening.append(measure)

    def _usual(self, field: str, opening_share: float) -> float:
        recent = sorted(getattr(measure, field) for measure in self.recent)
        opening = statistics.median(getattr(measure, field) for measure in self.opening)
        return max(recent[len(recent) * 3 // 4], opening_share * opening)

    def state_dict(self) -> dict[str, Any]:
        return {"recent": [m._asdict() for m in self.recent], "opening": [m._asdict() for m in self.opening]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent.clear()
        self.recent.extend(measure_from(record) for record in state["recent"])
        self.opening = [measure_from(record) for record in state["opening"]]


def measure_from(record: dict[str, Any]) -> Measure:
    """Strict JSON has null for what was not finite."""
    return Measure(*(math.nan if record[field] is None else record[field] for field in Measure._fields))  # type: ignore[arg-type]

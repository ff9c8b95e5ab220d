"""Is a step healthy? Its gradient norm, and arithmetic on numbers that all ranks share, so that they agree."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tt_ext.runtime import sharding
from tt_ext.runtime.torch_internals import norms


def local_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [shard for p in parameters if p.grad is not None and (shard := sharding.local(p.grad)).numel()]


def squared_norm(gradients: list[Tensor], device: torch.device) -> Tensor:
    """float64 [1], to be summed over the ranks. No host sync."""
    if not gradients:
        return torch.zeros(1, dtype=torch.float64, device=device)
    if gradients[0].is_cuda:
        parts = torch.stack(norms(gradients, torch.float32))
    else:
        # Along the last dimension first: the CPU sums fp32 squares in sequence, which is inexact for a large tensor.
        parts = torch.cat(
            [torch.linalg.vector_norm(g, dim=-1, dtype=torch.float32).flatten() for g in gradients]
        )
    total = parts.double().square().sum()
    # Cast through fp32 on purpose: a sum that overflows there would overflow Adam's second moment too.
    return total.float().double().to(device)[None]


Fault = Literal[
    "non-finite loss", "non-finite gradient", "loss spike", "gradient spike", "rising loss", "changed teacher"
]

_OPENING = 8  # how many of the run's first healthy steps set the floor under the limits
_LOWEST_OPENING_NORM = 0.01
_LOSS_MARGIN = 0.5  # nats per token for each unit of spike_factor


class StepMetrics(NamedTuple):
    """One pass over a step's batches, on all ranks."""

    loss: float
    terms: Mapping[str, float]  # by name, each a mean per token: `class_loss`, `kd_loss` and any others
    grad_norm: float
    tokens: int

    def to_json(self) -> dict[str, Any]:
        return {"loss": self.loss, **self.terms, "grad_norm": self.grad_norm, "tokens": self.tokens}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "StepMetrics":
        """A value that was not finite is stored as null, and comes back as NaN."""
        terms: dict[str, Any] = {name: math.nan if x is None else x for name, x in record.items()}
        loss, grad_norm, tokens = map(terms.pop, ("loss", "grad_norm", "tokens"))
        return cls(loss, terms, grad_norm, tokens)


class SpikeDetector:
    """Compares a step's loss and gradient norm with those of the recent healthy steps.

    Compared with recent steps alone, new data after a stretch of easy data would look like a spike. But new data
    has about the loss that all data had at the start, so the first steps set a floor under the limits.
    """

    def __init__(self, size: int, factor: float | None) -> None:
        self.factor = factor
        self.recent: deque[StepMetrics] = deque(maxlen=size)
        self.opening: list[StepMetrics] = []
        self.adopted: list[StepMetrics] = []  # spikes that turned out to be a change in the data

    def judge(self, metrics: StepMetrics) -> Fault | None:
        if not math.isfinite(metrics.loss):
            return "non-finite loss"
        if not math.isfinite(metrics.grad_norm):
            return "non-finite gradient"
        if self.factor is None or not self.recent:
            return None
        # The noise of a mean grows with 1 / sqrt(tokens), so a short step gets a wider margin.
        slack = math.sqrt(max(1, statistics.median(m.tokens for m in self.recent) / metrics.tokens))
        if not self.is_usual(metrics.loss, slack):
            return "loss spike"
        norm = self._usual("grad_norm", opening_share=0.5)
        if len(self.opening) < _OPENING:
            # Early norms vary widely, and start near zero if the student begins as a copy of the teacher.
            norm = self.factor * max(norm, _LOWEST_OPENING_NORM)
        return "gradient spike" if norm > 0 and metrics.grad_norm > slack * self.factor * norm else None

    def is_usual(self, loss: float, slack: float = 1.0) -> bool:
        if self.factor is None or not self.recent:
            return math.isfinite(loss)
        usual = self._usual("loss", opening_share=1)
        return loss <= usual + slack * max(self.factor * _LOSS_MARGIN, abs(usual) * self.factor / 5)

    def is_kd_loss_high(self, metrics: StepMetrics) -> bool:
        """Far above the recent steps', by a margin that is much narrower than that for a spike."""
        if self.factor is None or not self.recent:
            return False
        recent = sorted(step.terms["kd_loss"] for step in self.recent)
        usual = recent[len(recent) * 3 // 4]
        return metrics.terms["kd_loss"] > usual + max(_LOSS_MARGIN, abs(usual) / 2)

    def adopt(self, spikes: list[StepMetrics]) -> None:
        """Raises the limits permanently, so that steps like these no longer count as spikes."""
        self.adopted = spikes

    def accept(self, metrics: StepMetrics) -> None:
        self.recent.append(metrics)
        if len(self.opening) < _OPENING:
            self.opening.append(metrics)

    def _usual(self, field: str, opening_share: float) -> float:
        recent = sorted(getattr(metrics, field) for metrics in self.recent)
        opening = statistics.median(getattr(metrics, field) for metrics in self.opening)
        adopted = statistics.median([getattr(metrics, field) for metrics in self.adopted] or [-math.inf])
        return max(recent[len(recent) * 3 // 4], opening_share * opening, opening_share * adopted)

    def state_dict(self) -> dict[str, Any]:
        lists = {"recent": self.recent, "opening": self.opening, "adopted": self.adopted}
        return {name: [metrics.to_json() for metrics in steps] for name, steps in lists.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent.clear()
        self.recent.extend(StepMetrics.from_json(record) for record in state["recent"])
        self.opening = [StepMetrics.from_json(record) for record in state["opening"]]
        self.adopted = [StepMetrics.from_json(record) for record in state.get("adopted", ())]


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

"""What the reruns of a bad step showed, and the sentence that says so."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tt_ext.guard.health import Fault, StepMetrics
from tt_ext.guard.tracing import FirstBadModule
from tt_ext.runtime.execution_mode import ExecutionMode

COMPONENTS = {
    "fast_attention": "the fast attention path",
    "compile": "the compiled model",
    "fused_loss": "the fused loss",
    "precision": "half precision",
    "fp8_matmul": "fp8 matrix multiplication",
}
HUGE_WEIGHT = 1e4  # No healthy trained weight comes near it.


def with_component(mode: ExecutionMode, component: str, other: ExecutionMode) -> ExecutionMode:
    """A copy of `mode` in which that one component has the setting of `other`."""
    return dataclasses.replace(mode, **{component: getattr(other, component)})


def differences(mode: ExecutionMode, other: ExecutionMode) -> list[str]:
    return [name for name in COMPONENTS if getattr(mode, name) != getattr(other, name)]


@dataclass(frozen=True)
class Symptoms:
    """Collected from the failed pass itself, so they are available even if the fault cannot be reproduced."""

    ranks_with_bad_loss: list[int] = field(default_factory=list)
    bad_gradients: list[str] = field(default_factory=list)  # the first few parameters
    ranks_with_bad_gradient: list[int] = field(default_factory=list)
    largest_gradient: str | None = None
    huge_weights: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "ranks_with_bad_loss": self.ranks_with_bad_loss,
            "bad_gradients": self.bad_gradients,
            "ranks_with_bad_gradient": self.ranks_with_bad_gradient,
            "largest_gradient": self.largest_gradient,
            "huge_weights": self.huge_weights,
        }


@dataclass(frozen=True)
class Trial:
    name: str
    mode: ExecutionMode
    metrics: StepMetrics
    fault: Fault | None


@dataclass
class Diagnosis:
    fault: Fault
    metrics: StepMetrics
    mode: ExecutionMode
    symptoms: Symptoms
    history: dict[str, Any]  # the spike detector's state, so that a replay applies the same limits
    trials: list[Trial] = field(default_factory=list)
    components: list[str] = field(default_factory=list)  # without which the step is healthy
    one_off: bool = False
    weights_diverged: bool = False  # earlier weights score much better on batches that were healthy
    first_bad_module: FirstBadModule | None = None
    documents: list[str] = field(default_factory=list)  # origins of those in which the fault starts

    @property
    def cause(self) -> str:
        """One word for scripts; docs/nan.md lists them."""
        if self.one_off:
            return "one_off"
        if self.fault == "changed teacher":
            return "teacher_forward"
        if self.components:
            return "+".join(self.components)
        if self.symptoms.huge_weights or self.weights_diverged:
            return "weights"
        if self.documents:
            return "document"
        if self.first_bad_module:
            return f"{self.first_bad_module.model.split()[0]}_{self.first_bad_module.direction}"
        return {"non-finite loss": "loss", "non-finite gradient": "gradient"}.get(self.fault, "spike")

    @property
    def verdict(self) -> str:
        place, fault = self._place(), self.fault
        if self.one_off:
            return f"A one-off fault: the {fault} did not come again on the same batches and the same path."
        if fault == "changed teacher":
            return (
                f"The teacher has failed: kd_loss jumped to {self.metrics.terms['kd_loss']:.4g}, and its outputs "
                "for a fixed text are not those that it gave when the run started. A restart loads it again."
            )
        if self.components:
            names = " together with ".join(COMPONENTS[name] for name in self.components)
            return f"The {fault} comes from {names}, since the same batches are healthy without it{place}."
        if self.symptoms.huge_weights:
            name = self.symptoms.huge_weights[0]
            return (
                f"The weights have diverged: {name} holds values over {HUGE_WEIGHT:g}, which gives a {fault}."
            )
        if self.weights_diverged:
            return (
                f"The weights have diverged, which gives a {fault} (loss {self.metrics.loss:.4g}): earlier "
                "weights score much better on batches that were healthy."
            )
        if self.documents:
            more = f" and {len(self.documents) - 1} more" if len(self.documents) > 1 else ""
            return f"The {fault} comes from the document at {self.documents[0]}{more}{place}."
        if found := self.first_bad_module:
            return f"The {fault} comes from the {found.model}'s {found.direction} pass{place}."
        if fault == "non-finite loss":
            return "The loss itself is non-finite, though no module of either model gave a non-finite value."
        if fault == "non-finite gradient":
            return f"The loss is finite, but {self._bad_gradient()}."
        return (
            f"A finite {fault}: loss {self.metrics.loss:.4g} and gradient norm {self.metrics.grad_norm:.4g}, "
            f"largest in {self.symptoms.largest_gradient}."
        )

    def _place(self) -> str:
        first_bad_module = self.first_bad_module
        return (
            f"; it starts in the {first_bad_module.model}'s {first_bad_module.module}, {first_bad_module.direction}"
            if first_bad_module
            else ""
        )

    def _bad_gradient(self) -> str:
        symptoms = self.symptoms
        if not symptoms.bad_gradients:
            return f"the gradient of {symptoms.largest_gradient} is so large that its square overflows"
        ranks = ", ".join(map(str, symptoms.ranks_with_bad_gradient))
        return f"the gradient of {symptoms.bad_gradients[0]} is not, on rank {ranks}"

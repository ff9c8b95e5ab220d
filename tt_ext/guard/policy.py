"""What to do about each step. It decides only from numbers that all ranks share, so they always agree."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from tt_ext.config.schema import GuardConfig
from tt_ext.guard.diagnosis import COMPONENTS, Diagnosis, Symptoms, Trial, differences, taking
from tt_ext.guard.health import Measure, Window
from tt_ext.guard.scaler import LossScaler
from tt_ext.guard.tracing import Culprit
from tt_ext.runtime.console import warn
from tt_ext.runtime.route import Route, safe_route

Action = Literal["update", "skip", "rollback", "stop"]


class Step(Protocol):
    """One step's batches, which can be run any number of times. Every method is a collective."""

    tokens: int

    def attempt(self, route: Route, loss_scale: float = 1.0) -> Measure:
        """Forward and backward, from no gradient. The gradients stay until the next call."""

    def symptoms(self) -> Symptoms:
        """Of the last attempt."""

    def locate(self, route: Route) -> Culprit | None: ...


class Outcome(NamedTuple):
    action: Action  # on "update", the step holds the gradients to apply
    measure: Measure
    diagnosis: Diagnosis | None = None


@dataclass
class Tally:
    faults: dict[str, int] = field(default_factory=dict)  # by component
    switched_off: list[str] = field(default_factory=list)
    streak: int = 0  # skipped steps in a row
    skipped: int = 0
    recovered: int = 0
    unlabelled: int = 0
    updates: int = 0  # that the weights hold now
    rollbacks: int = 0
    distrusted: list[int] = field(default_factory=list)  # checkpoints that a rollback has already tried


class Guard:
    def __init__(self, config: GuardConfig, route: Route) -> None:
        self.config, self._chosen_route = config, route
        self.window = Window(config.spike_window, config.spike_factor)
        self.scaler = LossScaler()
        self.tally = Tally()

    @property
    def route(self) -> Route:
        route = self._chosen_route
        for component in self.tally.switched_off:
            route = taking(route, component, safe_route(route))
        return route

    def run(self, step: Step) -> Outcome:
        if step.tokens == 0:
            self.tally.unlabelled += 1
            return Outcome("skip", Measure(0.0, 0.0, 0.0, 0.0, 0))
        route = self.route
        measure = self.attempt(step, route)
        fault = self.window.judge(measure) if self.config.enabled else None
        if fault is None:
            return self._update(measure)
        diagnosis = Diagnosis(fault, measure, route, step.symptoms(), self.window.state_dict())
        healthy = self._investigate(step, diagnosis)
        if self.config.fatal:
            return Outcome("stop", measure, diagnosis)
        if healthy is None:
            return Outcome(self._after_skipping(), measure, diagnosis)
        self.tally.recovered += 1
        self._blame(diagnosis.components)
        return self._update(healthy, diagnosis)

    def why_stopped(self) -> str:
        config = self.config
        if config.fatal:
            return "guard.fatal is set"
        if self.tally.skipped > config.max_skipped_steps:
            return f"more than guard.max_skipped_steps={config.max_skipped_steps} steps have been skipped"
        return f"{self.tally.streak} steps in a row were bad, and guard.max_rollbacks={config.max_rollbacks} is spent"

    def attempt(self, step: Step, route: Route) -> Measure:
        if route.precision == "fp16":
            return self.scaler.run(lambda scale: step.attempt(route, scale))
        return step.attempt(route)

    def trial(self, name: str, step: Step, route: Route) -> Trial:
        measure = self.attempt(step, route)
        return Trial(name, route, measure, self.window.judge(measure))

    def _investigate(self, step: Step, diagnosis: Diagnosis) -> Measure | None:
        """Fills in the diagnosis. If it returns a measure, the step holds that healthy pass's gradients."""

        def is_healthy(name: str, route: Route) -> bool:
            diagnosis.trials.append(self.trial(name, step, route))
            return diagnosis.trials[-1].fault is None

        def locate() -> None:
            if diagnosis.fault.startswith("non-finite") and (culprit := step.locate(route)):
                diagnosis.culprit, diagnosis.documents = culprit, culprit.documents

        route, safe = diagnosis.route, safe_route(diagnosis.route)
        if not self.config.retry or not is_healthy("safe path", safe):
            locate()
            return None
        if route == safe or is_healthy("as it ran", route):
            diagnosis.one_off = True
            return diagnosis.trials[-1].measure
        suspects = differences(route, safe)
        guilty = [name for name in suspects if not is_healthy(f"only {name}", taking(safe, name, route))]
        diagnosis.components = guilty or suspects
        locate()
        return diagnosis.trials[-1].measure if is_healthy("safe path", safe) else None

    def _update(self, measure: Measure, diagnosis: Diagnosis | None = None) -> Outcome:
        self.window.accept(measure)
        self.tally.streak = 0
        self.tally.updates += 1
        return Outcome("update", measure, diagnosis)

    def _after_skipping(self) -> Action:
        tally, config = self.tally, self.config
        tally.streak += 1
        tally.skipped += 1
        if tally.skipped > config.max_skipped_steps:
            return "stop"
        if tally.streak < config.rollback_after:
            return "skip"
        if tally.rollbacks >= config.max_rollbacks:
            return "stop"
        tally.rollbacks, tally.streak = tally.rollbacks + 1, 0
        return "rollback"

    def _blame(self, components: list[str]) -> None:
        tally = self.tally
        tally.faults = dict(Counter(tally.faults) + Counter(components))
        for name in components:
            if tally.faults[name] >= self.config.switch_off_after:
                tally.switched_off.append(name)
                warn(
                    f"{COMPONENTS[name]} has been at fault {tally.faults[name]} times: it stays off for this run."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"window": self.window.state_dict(), "scaler": vars(self.scaler), "tally": vars(self.tally)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.window.load_state_dict(state["window"])
        self.scaler, self.tally = LossScaler(**state["scaler"]), Tally(**state["tally"])

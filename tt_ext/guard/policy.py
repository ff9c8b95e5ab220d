"""What to do about each step. It decides only from numbers that all ranks share, so they always agree."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tt_ext.config.schema import GuardConfig
from tt_ext.guard.diagnosis import COMPONENTS, Diagnosis, Symptoms, Trial, differences, taking
from tt_ext.guard.divergence import LossTrend, Score, WeightHistory, rollback_target
from tt_ext.guard.health import Measure, Window, measure_from
from tt_ext.guard.scaler import LossScaler
from tt_ext.guard.tracing import Culprit
from tt_ext.runtime.console import warn
from tt_ext.runtime.route import Route, safe_route


class Step(Protocol):
    """One step's batches, which can be run any number of times. Every method is a collective."""

    number: int
    tokens: int

    def attempt(self, route: Route, loss_scale: float = 1.0) -> Measure:
        """Forward and backward, from no gradient. The gradients stay until the next call."""

    def symptoms(self) -> Symptoms:
        """Of the last attempt."""

    def locate(self, route: Route) -> Culprit | None: ...


class Outcome(NamedTuple):
    measure: Measure
    update: bool = False  # the step holds healthy gradients to apply
    diagnosis: Diagnosis | None = None
    rollback_to: int | None = None  # the checkpoint step to restore; 0 is the initial weights
    stop_reason: str | None = None
    is_new_normal: bool = False  # steps like this one will be trained on from now on

    @property
    def action(self) -> str:
        """As an incident records it."""
        if self.stop_reason is not None:
            return "stop"
        if self.rollback_to is not None:
            return "rollback"
        return "update" if self.update else "skip"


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
    rollbacks_at_stop: int = 0  # A run that is resumed after a stop gets `max_rollbacks` anew.


class Guard:
    def __init__(self, config: GuardConfig, route: Route) -> None:
        self.config, self._chosen_route = config, route
        self.scaler = LossScaler()
        self.tally = Tally()
        self.forget_losses()

    @property
    def route(self) -> Route:
        route = self._chosen_route
        for component in self.tally.switched_off:
            route = taking(route, component, safe_route(route))
        return route

    def forget_losses(self) -> None:
        """For when earlier losses say nothing about later ones, as after a change of the objective."""
        self.window = Window(self.config.spike_window, self.config.spike_factor)
        self.trend = LossTrend(self.config.spike_factor, self.config.spike_window)
        self._recent_skips: dict[int, Measure] = {}  # by step, within the last `spike_window` steps

    def run(self, step: Step, history: WeightHistory) -> Outcome:
        if step.tokens == 0:
            self.tally.unlabelled += 1
            return Outcome(Measure(0.0, 0.0, 0.0, 0.0, 0))
        route = self.route
        measure = self.attempt(step, route)
        if not self.config.enabled:
            self.tally.updates += 1
            return Outcome(measure, update=True)
        if (fault := self.window.judge(measure)) is None:
            return self._after_healthy_step(step, measure, history)
        diagnosis = Diagnosis(fault, measure, route, step.symptoms(), self.window.state_dict())
        healthy = self._investigate(step, diagnosis)
        if healthy is None or self.config.fatal:
            return self._after_bad_step(step, diagnosis, history)
        self.tally.recovered += 1
        self._blame(diagnosis.components)
        return self._update(healthy, diagnosis)

    def check_final_weights(self, history: WeightHistory) -> int | None:
        """The step to roll back to, if the last updates did harm. No later step would show it."""
        if not (self.config.enabled and self.tally.updates):
            return None
        current = history.score_current()
        if self.trend.is_near_lowest(current):
            return None
        target = self._rollback_target(current, history.score_earlier())
        self.tally.rollbacks += target is not None
        return target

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

    def _after_healthy_step(self, step: Step, measure: Measure, history: WeightHistory) -> Outcome:
        if not self.trend.is_rising(measure.loss):
            return self._update(measure)
        current, earlier = history.score_current(), history.score_earlier()
        if (target := self._rollback_target(current, earlier)) is None:
            is_best = all(current.loss <= score.loss for score in earlier.values())
            self.trend.accept_rise(measure.loss, is_best)
            return self._update(measure)
        diagnosis = Diagnosis("rising loss", measure, self.route, Symptoms(), self.window.state_dict())
        self.tally.skipped += 1
        return self._roll_back(diagnosis, target, self._spent_skip_budget())

    def _after_bad_step(self, step: Step, diagnosis: Diagnosis, history: WeightHistory) -> Outcome:
        tally, config, measure = self.tally, self.config, diagnosis.measure
        tally.streak += 1
        tally.skipped += 1
        oldest = step.number - config.spike_window
        self._recent_skips = {n: m for n, m in self._recent_skips.items() if n > oldest}
        self._recent_skips[step.number] = measure
        spikes = self._lasting_spikes(step.number)
        is_check_due = tally.streak % config.rollback_after == 0 or spikes
        current = None
        if tally.updates and (is_check_due or self._spent_skip_budget()):
            current = history.score_current()
            if (target := self._rollback_target(current, history.score_earlier())) is not None:
                return self._roll_back(diagnosis, target, self._spent_skip_budget())
        # If batches that were healthy now spike too, the teacher or the device has changed, not the data.
        is_new_normal = bool(spikes) and current is not None and self.window.is_usual(current.loss)
        if is_new_normal:
            self.window.adopt(spikes)
            self._recent_skips, tally.streak = {}, 0
        if reason := self._spent_skip_budget():
            return self._stop(Outcome(measure, diagnosis=diagnosis), reason)
        return Outcome(measure, diagnosis=diagnosis, is_new_normal=is_new_normal)

    def _lasting_spikes(self, number: int) -> list[Measure]:
        """The recent finite spikes, if they come in a row or so often that the data seems to have changed."""
        config = self.config
        spikes = {n: m for n, m in self._recent_skips.items() if math.isfinite(m.loss + m.grad_norm)}
        in_a_row = all(number - back in spikes for back in range(config.rollback_after))
        often = number in spikes and len(spikes) >= max(config.rollback_after, config.spike_window // 8)
        return list(spikes.values()) if in_a_row or often else []

    def _rollback_target(self, current: Score, earlier: dict[int, Score]) -> int | None:
        return rollback_target(current, earlier, self.config.spike_factor)

    def _update(self, measure: Measure, diagnosis: Diagnosis | None = None) -> Outcome:
        self.window.accept(measure)
        self.trend.add(measure.loss)
        self.tally.streak = 0
        self.tally.updates += 1
        return Outcome(measure, update=True, diagnosis=diagnosis)

    def _roll_back(self, diagnosis: Diagnosis, target: int, stop_reason: str | None) -> Outcome:
        tally, budget = self.tally, self.config.max_rollbacks
        diagnosis.weights_diverged = True
        if tally.rollbacks - tally.rollbacks_at_stop >= budget:
            stop_reason = (
                stop_reason or f"the weights have diverged, and guard.max_rollbacks={budget} is spent"
            )
        tally.rollbacks += 1
        tally.streak = 0
        outcome = Outcome(diagnosis.measure, diagnosis=diagnosis, rollback_to=target)
        return self._stop(outcome, stop_reason) if stop_reason else outcome

    def _spent_skip_budget(self) -> str | None:
        """Why the run must stop after the step that has just been skipped, if it must."""
        config, tally, recent = self.config, self.tally, len(self._recent_skips)
        if config.fatal:
            return "guard.fatal is set"
        if config.max_skipped_steps is not None:
            if tally.skipped > config.max_skipped_steps:
                return f"more than guard.max_skipped_steps={config.max_skipped_steps} steps have been skipped"
        elif config.max_skipped_rate is not None and recent > config.max_skipped_rate * config.spike_window:
            return (
                f"{recent} of the last {config.spike_window} steps were skipped, which is more than "
                f"guard.max_skipped_rate={config.max_skipped_rate}"
            )
        if tally.streak >= config.rollback_after * (config.max_rollbacks + 1):
            return (
                f"{tally.streak} steps in a row were bad, and guard.max_rollbacks={config.max_rollbacks} is "
                f"spent: each guard.rollback_after={config.rollback_after} bad steps in a row count as one"
            )
        return None

    def _stop(self, outcome: Outcome, reason: str) -> Outcome:
        """Clears what led to the stop, so that a resumed run does not stop again at its first bad step."""
        self._recent_skips = {}
        self.tally.streak, self.tally.rollbacks_at_stop = 0, self.tally.rollbacks
        return outcome._replace(stop_reason=reason)

    def _blame(self, components: list[str]) -> None:
        tally = self.tally
        tally.faults = dict(Counter(tally.faults) + Counter(components))
        for name in components:
            if tally.faults[name] >= self.config.switch_off_after:
                tally.switched_off.append(name)
                warn(
                    f"{COMPONENTS[name]} has been at fault {tally.faults[name]} times: it stays off for this run."
                )

    def rewind(self, state: dict[str, Any] | None) -> None:
        """After a rollback: judge by the losses that the restored weights had. None is the initial weights."""
        self.forget_losses()
        self.tally.updates = state["tally"]["updates"] if state else 0
        if state:
            self._load_losses(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "window": self.window.state_dict(),
            "trend": self.trend.state_dict(),
            "recent_skips": {str(step): measure._asdict() for step, measure in self._recent_skips.items()},
            "scaler": dict(vars(self.scaler)),
            "tally": vars(self.tally) | {"switched_off": list(self.tally.switched_off)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_losses(state)
        self._recent_skips = {int(n): measure_from(m) for n, m in state.get("recent_skips", {}).items()}
        self.scaler = LossScaler(**state["scaler"])
        self.tally = Tally(**{key: value for key, value in state["tally"].items() if key != "distrusted"})

    def _load_losses(self, state: dict[str, Any]) -> None:
        self.window.load_state_dict(state["window"])
        if "trend" in state:
            self.trend.load_state_dict(state["trend"])
        else:  # Format version 1 has no trend, but the window holds the losses to rebuild it from.
            for measure in self.window.recent:
                self.trend.add(measure.loss)

"""What to do about each step. It decides only from numbers that all ranks share, so they always agree."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tt_ext.config.schema import GuardConfig
from tt_ext.data.loader import Cursor
from tt_ext.guard import divergence
from tt_ext.guard.diagnosis import COMPONENTS, Diagnosis, Symptoms, Trial, differences, with_component
from tt_ext.guard.divergence import (
    Differentiable,
    Losses,
    LossHistory,
    LossTrend,
    ReferenceStep,
    ReferenceSteps,
    Score,
    WeightHistory,
)
from tt_ext.guard.health import LossScaler, SpikeDetector, StepMetrics
from tt_ext.guard.tracing import FirstBadModule
from tt_ext.runtime.execution_mode import ExecutionMode, safe_mode
from tt_ext.runtime.logging import logger


@dataclass
class GuardStats:
    faults: dict[str, int] = field(default_factory=dict)  # by component
    switched_off: list[str] = field(default_factory=list)
    streak: int = 0  # skipped steps in a row
    skipped: int = 0
    recovered: int = 0
    unsupervised: int = 0
    updates: int = 0  # that the weights hold now
    rollbacks: int = 0
    rollbacks_at_stop: int = 0  # A run that is resumed after a stop gets `max_rollbacks` anew.

    def to_json(self) -> dict[str, Any]:
        return {
            "faults": dict(self.faults),
            "switched_off": list(self.switched_off),
            "streak": self.streak,
            "skipped": self.skipped,
            "recovered": self.recovered,
            "unlabelled": self.unsupervised,
            "updates": self.updates,
            "rollbacks": self.rollbacks,
            "rollbacks_at_stop": self.rollbacks_at_stop,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "GuardStats":
        return cls(
            faults=dict(record["faults"]),
            switched_off=list(record["switched_off"]),
            streak=record["streak"],
            skipped=record["skipped"],
            recovered=record["recovered"],
            unsupervised=record["unlabelled"],
            updates=record["updates"],
            rollbacks=record["rollbacks"],
            rollbacks_at_stop=record.get("rollbacks_at_stop", 0),
        )


_MAX_WAITS = 3  # times `rollback_after`: how long gradient spikes on every batch are skipped


class Step(Differentiable, Protocol):
    """One step's batches, which can be run any number of times. Every method is a collective."""

    number: int
    tokens: int
    has_labels: bool  # False for an on-policy step
    has_own_objective: bool  # It is on-policy, and its loss cannot be compared with an off-policy step's.
    cursor: Cursor  # the data loader's position before this step

    def symptoms(self) -> Symptoms:
        """Where the last `forward_backward` left bad values."""

    def locate(self, mode: ExecutionMode) -> FirstBadModule | None: ...


class Outcome(NamedTuple):
    metrics: StepMetrics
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


class Guard:
    def __init__(self, config: GuardConfig, mode: ExecutionMode) -> None:
        self.config, self._chosen_mode = config, mode
        self.scaler = LossScaler()
        self.stats = GuardStats()
        self.final_warning: str | None = None  # set by `check_final_weights`
        self.forget_losses()

    @property
    def mode(self) -> ExecutionMode:
        mode = self._chosen_mode
        for component in self.stats.switched_off:
            mode = with_component(mode, component, safe_mode(mode))
        return mode

    @property
    def spikes(self) -> SpikeDetector:
        return self._losses.spikes

    @property
    def trend(self) -> LossTrend:
        return self._losses.trend

    @property
    def references(self) -> ReferenceSteps:
        return self._losses.references

    def forget_losses(self) -> None:
        """For when earlier losses say nothing about later ones, as after a change of the objective."""
        self._usual, self._on_policy = (
            LossHistory(self.config.spike_factor, self.config.spike_window) for _ in range(2)
        )
        self._losses = self._usual  # of the latest step's objective
        self._recent_skips: dict[int, StepMetrics] = {}  # by step, within the last `spike_window` steps

    def run(self, step: Step, history: WeightHistory) -> Outcome:
        if step.tokens == 0:
            self.stats.unsupervised += 1
            return Outcome(StepMetrics(0.0, {"class_loss": 0.0, "kd_loss": 0.0}, 0.0, 0))
        mode, self._losses = self.mode, self._on_policy if step.has_own_objective else self._usual
        metrics = self.attempt(step, mode)
        if not self.config.enabled:
            self.stats.updates += 1
            return Outcome(metrics, update=True)
        fault = self.spikes.judge(metrics)
        # A teacher that fails with finite values may stay below the spike limit, and would be imitated.
        is_finite = fault in (None, "loss spike", "gradient spike")
        if is_finite and self.spikes.is_kd_loss_high(metrics) and history.has_teacher_changed():
            diagnosis = Diagnosis("changed teacher", metrics, mode, Symptoms(), self.spikes.state_dict())
            return self._after_bad_step(step, diagnosis, history)
        if fault is None:
            return self._after_healthy_step(step, metrics, history)
        diagnosis = Diagnosis(fault, metrics, mode, step.symptoms(), self.spikes.state_dict())
        healthy = self._investigate(step, diagnosis)
        if healthy is None or self.config.fatal:
            return self._after_bad_step(step, diagnosis, history)
        self.stats.recovered += 1
        self._blame(diagnosis.components)
        return self._update(step, healthy, diagnosis)

    def check_final_weights(self, history: WeightHistory) -> int | None:
        """The step to roll back to, if the last updates did harm. No later step would show it."""
        if not (self.config.enabled and self.stats.updates):
            return None
        steps = self.references.all()
        # A run that ends close to its lowest loss needs no comparison.
        if self.trend.is_near_lowest(history.score_current(steps[-2:])):
            return None
        if (target := self._compare_weights(history)[0]) is not None:
            self.stats.rollbacks += 1
            return target
        current = history.score_current(steps, whole_steps=True)
        if (share := divergence.worse_than_in_training(current, steps, self.config.spike_factor)) >= 0.25:
            lowest = min(step.losses.loss for step in steps if step.losses)
            self.final_warning = (
                f"The run ended worse than its best: on {share:.0%} of a sample of its own training batches, the "
                f"model does far worse than when it trained on them (mean loss {current.mean.loss:.4f}, where the "
                f"lowest was {lowest:.4f}). No checkpoint is clearly better. Lower optimizer.lr, or shuffle the data."
            )
        return None

    def is_worth_keeping(self, history: WeightHistory) -> bool:
        """Do the weights score about as well as at the run's best? It takes one forward pass."""
        if not self.config.enabled:
            return True
        # Not the very last batch: diverging weights can still fit the one that they have just trained on.
        return self.trend.is_near_lowest(history.score_current(self.references.all()[-2:][:1]))

    def attempt(self, step: Differentiable, mode: ExecutionMode) -> StepMetrics:
        if mode.precision == "fp16":
            return self.scaler.run(lambda scale: step.forward_backward(mode, scale))
        return step.forward_backward(mode)

    def trial(self, name: str, step: Step, mode: ExecutionMode) -> Trial:
        metrics = self.attempt(step, mode)
        return Trial(name, mode, metrics, self.spikes.judge(metrics))

    def _investigate(self, step: Step, diagnosis: Diagnosis) -> StepMetrics | None:
        """Fills in the diagnosis. If it returns metrics, the step holds that healthy pass's gradients."""

        def is_healthy(name: str, mode: ExecutionMode) -> bool:
            diagnosis.trials.append(self.trial(name, step, mode))
            return diagnosis.trials[-1].fault is None

        def locate() -> None:
            if diagnosis.fault.startswith("non-finite") and (first_bad_module := step.locate(mode)):
                diagnosis.first_bad_module, diagnosis.documents = first_bad_module, first_bad_module.documents

        mode, safe = diagnosis.mode, safe_mode(diagnosis.mode)
        if not self.config.retry or not is_healthy("safe path", safe):
            locate()
            return None
        if mode == safe or is_healthy("as it ran", mode):
            diagnosis.one_off = True
            return diagnosis.trials[-1].metrics
        suspects = differences(mode, safe)
        at_fault = [
            name for name in suspects if not is_healthy(f"only {name}", with_component(safe, name, mode))
        ]
        diagnosis.components = at_fault or suspects
        locate()
        return diagnosis.trials[-1].metrics if is_healthy("safe path", safe) else None

    def _after_healthy_step(self, step: Step, metrics: StepMetrics, history: WeightHistory) -> Outcome:
        if not self.trend.is_rising(metrics.loss):
            return self._update(step, metrics)
        target, current = self._compare_weights(history)
        if target is None:
            is_healthy = divergence.is_plainly_healthy(
                current, self.references.all(), self.config.spike_factor
            )
            self.trend.accept_rise(metrics.loss, is_healthy)
            return self._update(step, metrics)
        diagnosis = Diagnosis("rising loss", metrics, self.mode, Symptoms(), self.spikes.state_dict())
        self.stats.skipped += 1
        return self._roll_back(diagnosis, target, self._spent_skip_budget())

    def _after_bad_step(self, step: Step, diagnosis: Diagnosis, history: WeightHistory) -> Outcome:
        stats, config, metrics = self.stats, self.config, diagnosis.metrics
        stats.streak += 1
        stats.skipped += 1
        oldest = step.number - config.spike_window
        self._recent_skips = {n: m for n, m in self._recent_skips.items() if n > oldest}
        self._recent_skips[step.number] = metrics
        spikes = self._lasting_spikes(step.number)
        is_check_due = stats.streak % config.rollback_after == 0 or spikes
        current = None
        if stats.updates and (is_check_due or self._spent_skip_budget()):
            target, current = self._compare_weights(history)
            if target is not None:
                return self._roll_back(diagnosis, target, self._spent_skip_budget())
        # If batches that were healthy now spike too, the teacher or the device has changed, not the data.
        is_new_normal = (
            bool(spikes)
            and diagnosis.fault != "changed teacher"
            and current is not None
            and self.spikes.is_usual(current.mean.loss)
            and (self._has_waited_enough() or self._earlier_gradient_is_usual(step.number, history))
        )
        if is_new_normal:
            self.spikes.adopt(spikes)
            self._recent_skips, stats.streak = {}, 0
        if reason := self._spent_skip_budget():
            return self._stop(Outcome(metrics, diagnosis=diagnosis), reason)
        return Outcome(metrics, diagnosis=diagnosis, is_new_normal=is_new_normal)

    def _has_waited_enough(self) -> bool:
        """Healthy weights can give large gradients on every batch too. Skipping never changes that, so it must end."""
        return self.stats.streak >= self.config.rollback_after * min(
            _MAX_WAITS, self.config.max_rollbacks + 1
        )

    def _earlier_gradient_is_usual(self, number: int, history: WeightHistory) -> bool:
        """Runs the last healthy step's batches again: scoring them has no backward pass, which may be what fails."""
        metrics = self.attempt(history.step_on(self.references.all()[-1], number), self.mode)
        return self.spikes.judge(metrics) not in ("gradient spike", "non-finite gradient")

    def _lasting_spikes(self, number: int) -> list[StepMetrics]:
        """The recent finite spikes, if they come in a row or so often that the data seems to have changed."""
        config = self.config
        spikes = {n: m for n, m in self._recent_skips.items() if math.isfinite(m.loss + m.grad_norm)}
        in_a_row = all(number - back in spikes for back in range(config.rollback_after))
        often = number in spikes and len(spikes) >= max(config.rollback_after, config.spike_window // 8)
        return list(spikes.values()) if in_a_row or often else []

    def _compare_weights(self, history: WeightHistory) -> tuple[int | None, Score]:
        """The step to roll back to, if the weights have diverged, and their score."""
        steps, factor = self.references.all(), self.config.spike_factor
        current = history.score_current(steps)
        if divergence.is_plainly_healthy(current, steps, factor):
            return None, current
        return divergence.rollback_target(current, history.score_earlier(steps), factor), current

    def _update(self, step: Step, metrics: StepMetrics, diagnosis: Diagnosis | None = None) -> Outcome:
        self.spikes.accept(metrics)
        self.trend.add(metrics.loss)
        losses = Losses(metrics.loss, metrics.terms["class_loss"]) if step.has_labels else None
        self.references.add(ReferenceStep(step.cursor, losses, step.has_own_objective))
        self.stats.streak = 0
        self.stats.updates += 1
        return Outcome(metrics, update=True, diagnosis=diagnosis)

    def _roll_back(self, diagnosis: Diagnosis, target: int, stop_reason: str | None) -> Outcome:
        stats, budget = self.stats, self.config.max_rollbacks
        diagnosis.weights_diverged = True
        if stats.rollbacks - stats.rollbacks_at_stop >= budget:
            stop_reason = (
                stop_reason or f"the weights have diverged, and guard.max_rollbacks={budget} is spent"
            )
        stats.rollbacks += 1
        stats.streak = 0
        outcome = Outcome(diagnosis.metrics, diagnosis=diagnosis, rollback_to=target)
        return self._stop(outcome, stop_reason) if stop_reason else outcome

    def _spent_skip_budget(self) -> str | None:
        """Why the run must stop after the step that has just been skipped, if it must."""
        config, stats, recent = self.config, self.stats, len(self._recent_skips)
        if config.fatal:
            return "guard.fatal is set"
        if config.max_skipped_steps is not None:
            if stats.skipped > config.max_skipped_steps:
                return f"more than guard.max_skipped_steps={config.max_skipped_steps} steps have been skipped"
        elif config.max_skipped_rate is not None and recent > config.max_skipped_rate * config.spike_window:
            return (
                f"{recent} of the last {config.spike_window} steps were skipped, which is more than "
                f"guard.max_skipped_rate={config.max_skipped_rate}"
            )
        if stats.streak >= config.rollback_after * (config.max_rollbacks + 1):
            return (
                f"{stats.streak} steps in a row were bad, and guard.max_rollbacks={config.max_rollbacks} is "
                f"spent: each guard.rollback_after={config.rollback_after} bad steps in a row count as one"
            )
        return None

    def _stop(self, outcome: Outcome, reason: str) -> Outcome:
        """Clears what led to the stop, so that a resumed run does not stop again at its first bad step."""
        self._recent_skips = {}
        self.stats.streak, self.stats.rollbacks_at_stop = 0, self.stats.rollbacks
        return outcome._replace(stop_reason=reason)

    def _blame(self, components: list[str]) -> None:
        stats = self.stats
        stats.faults = dict(Counter(stats.faults) + Counter(components))
        for name in components:
            if stats.faults[name] >= self.config.switch_off_after:
                stats.switched_off.append(name)
                logger.warning(
                    f"{COMPONENTS[name]} has been at fault {stats.faults[name]} times: it stays off for this run."
                )

    def rewind(self, state: dict[str, Any] | None) -> None:
        """After a rollback: judge by the losses that the restored weights had. None is the initial weights."""
        self.forget_losses()
        self.stats.updates = GuardStats.from_json(state["tally"]).updates if state else 0
        if state:
            self._load_losses(state)

    def state_dict(self) -> dict[str, Any]:
        on_policy = self._on_policy.state_dict() | {"is_latest": self._losses is self._on_policy}
        return {
            **self._usual.state_dict(),
            **({"on_policy": on_policy} if self._on_policy.references.seen else {}),
            "recent_skips": {str(step): metrics.to_json() for step, metrics in self._recent_skips.items()},
            "scaler": self.scaler.to_json(),
            "tally": self.stats.to_json(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._load_losses(state)
        self._recent_skips = {
            int(n): StepMetrics.from_json(m) for n, m in state.get("recent_skips", {}).items()
        }
        self.scaler = LossScaler.from_json(state["scaler"])
        self.stats = GuardStats.from_json(state["tally"])

    def _load_losses(self, state: dict[str, Any]) -> None:
        self._usual.load_state_dict(state)
        if on_policy := state.get("on_policy"):
            self._on_policy.load_state_dict(on_policy)
            self._losses = self._on_policy if on_policy["is_latest"] else self._usual

"""The training loop."""

import dataclasses
import shlex
import time
from dataclasses import dataclass
from typing import Any

from tt_ext.data.stream import Stream
from tt_ext.errors import UserError
from tt_ext.guard.policy import Guard, Outcome
from tt_ext.runtime.console import warn
from tt_ext.runtime.exits import Stopped, StopRequest
from tt_ext.runtime.machine import peak_memory_gib
from tt_ext.training.datasets import Data
from tt_ext.training.journal import Journal
from tt_ext.training.optimizing import Optimizing
from tt_ext.training.recording import IncidentRecorder
from tt_ext.training.rollouts import Rollouts
from tt_ext.training.state import RunState
from tt_ext.training.step import Engine, TrainingStep, count_tokens
from tt_ext.training.validation import validate


@dataclass
class Trainer:
    engine: Engine
    data: Data
    stream: Stream
    rollouts: Rollouts
    guard: Guard
    optimizing: Optimizing
    state: RunState
    recorder: IncidentRecorder
    journal: Journal
    total_steps: int
    stop: StopRequest = dataclasses.field(default_factory=StopRequest)

    def train(self) -> None:
        config, state = self.engine.pair.config, self.state
        with self.stop.listening():
            while True:
                is_last = state.step >= self.total_steps
                if is_last or state.step == 0 or _is_due(state.step, config.run_val_every_n_steps):
                    self._validate()
                signal_number = self._stop_signal()
                # In a run of bad steps the weights are suspect, and must not push good checkpoints out.
                is_routine = _is_due(state.step, config.save_every_n_steps) and not self.guard.tally.streak
                if is_last or signal_number or is_routine:
                    self.journal.sync()
                    state.save()
                if signal_number:
                    raise Stopped(f"Stopped after step {state.step}. {state.how_to_go_on()}", signal_number)
                if is_last:
                    return
                self._train_step()

    def _train_step(self) -> None:
        engine, state, world, started = self.engine, self.state, self.engine.world, time.perf_counter()
        number = state.step + 1
        share, cursor = self.stream.take(state.cursor)
        notes: dict[str, Any] = {}
        if on_policy := self.rollouts.is_due(number):
            share, counts = self.rollouts.replace_answers(number, share, self.guard.route)
            notes = {"on_policy": True, **counts}
        share = engine.injector.before_step(number, world.rank, share)
        (tokens,) = world.sum_counts([count_tokens(share)])
        step = TrainingStep(engine, number, {world.rank: share}, tokens, labelled=not on_policy)

        outcome = self.guard.run(step)
        if outcome.diagnosis is not None:
            notes |= self.recorder.record(step, outcome, state.weights_version)
        lr = self.optimizing.lr
        if outcome.action == "update":
            self.optimizing.update(outcome.measure.grad_norm)
        self.optimizing.advance()
        state.step, state.cursor = number, cursor
        if outcome.action == "rollback":
            notes["rolled_back_to"] = state.roll_back()

        seconds = time.perf_counter() - started
        self.journal.step(
            {"step": number, **outcome.measure._asdict(), "lr": lr, "skipped": outcome.action != "update"}
            | {"epoch": cursor.epoch, "seconds": seconds, "tokens_per_second": tokens / seconds}
            | {"peak_memory_gib": peak_memory_gib(world.device), **notes}
        )
        if tokens == 0:
            warn(f"step {number} has no supervised token, so it makes no update.")
        if outcome.action == "stop":
            raise self._diagnosis(outcome)

    def _validate(self) -> None:
        if self.data.validation is not None and not self.journal.has_validation(self.state.step):
            items, dealer = self.data.validation, self.stream.dealer
            if losses := validate(
                self.engine, items, dealer, self.guard.route, lambda: bool(self._stop_signal())
            ):
                self.journal.validation({"step": self.state.step, **losses})

    def _stop_signal(self) -> int:
        """A signal may reach one rank only. All get the same answer."""
        received, total = self.engine.world.sum_counts(
            [bool(self.stop.signal_number), self.stop.signal_number]
        )
        return total // received if received else 0

    def _diagnosis(self, outcome: Outcome) -> UserError:
        assert outcome.diagnosis is not None
        folder = self.recorder.last_folder
        return UserError(
            f"The guard stopped the run at step {self.state.step}: {self.guard.why_stopped()}.\n"
            f"{outcome.diagnosis.verdict}\n"
            + (f"To find out more: tt-ext replay {shlex.quote(str(folder))}\n" if folder else "")
            + f"Remove the cause, or lower optimizer.lr if the weights diverged. {self.state.how_to_go_on()}"
        )


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0

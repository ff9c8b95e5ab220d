"""The training loop."""

import dataclasses
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tt_ext.checkpoint.emergency_save import saving_on_out_of_memory
from tt_ext.checkpoint.state import RunState
from tt_ext.data.loader import DataLoader
from tt_ext.data.prepare import Data
from tt_ext.distributed.exits import Stopped, StopRequest
from tt_ext.errors import UserError
from tt_ext.generation.rollouts import Rollouts
from tt_ext.guard.policy import Guard, Outcome
from tt_ext.report.metrics_logger import MetricsLogger
from tt_ext.report.outcome import best_validation
from tt_ext.training.diagnostics import IncidentRecorder
from tt_ext.training.optimizer import Optimizing
from tt_ext.training.step import Engine, TrainingStep, count_tokens
from tt_ext.training.validation import mean_losses
from tt_ext.training.weight_history import CheckpointHistory
from tt_ext.utils.device import peak_memory_gib
from tt_ext.utils.logging import logger


@dataclass
class Trainer:
    engine: Engine
    data: Data
    loader: DataLoader
    rollouts: Rollouts
    guard: Guard
    optimizing: Optimizing
    state: RunState
    recorder: IncidentRecorder
    metrics_logger: MetricsLogger
    total_steps: int
    stop: StopRequest = dataclasses.field(default_factory=StopRequest)

    def __post_init__(self) -> None:
        self.config, self.world = self.engine.pair.config, self.engine.world
        self.history = CheckpointHistory(self.engine, self.loader, self.state)
        self._last_save_time = time.monotonic()
        self._is_updating = False

    def train(self) -> None:
        state = self.state
        with self.stop.listening(), saving_on_out_of_memory(self.world, self._emergency_save) as mark_updated:
            outcome = None
            while True:
                mark_updated()
                is_last = state.step >= self.total_steps
                is_stopped = outcome is not None and outcome.stop_reason is not None
                if is_last or state.step == 0 or _is_due(state.step, self.config.run_val_every_n_steps):
                    self._validate()
                signal_number, is_time_up = self._poll()
                is_ending = is_last or is_stopped or signal_number != 0
                if is_ending or is_time_up or self._is_worth_a_checkpoint(outcome):
                    self._save(wait=is_ending)
                if outcome is not None and is_stopped:
                    raise self._stop_error(outcome)
                if signal_number:
                    raise Stopped(f"Stopped after step {state.step}. {state.how_to_go_on()}", signal_number)
                if is_last:
                    return
                outcome = self._train_step()

    def _train_step(self) -> Outcome:
        engine, state, world, started = self.engine, self.state, self.world, time.perf_counter()
        number = state.step + 1
        world.watchdog.progress(f"step {number}")
        microbatches, cursor = self.loader.take(state.cursor)
        notes: dict[str, Any] = {}
        if on_policy := self.rollouts.is_due(number):
            microbatches, counts = self.rollouts.replace_answers(number, microbatches, self.guard.mode)
            notes = {"on_policy": True, **counts}
        microbatches = engine.injector.before_step(number, world.rank, microbatches)
        (tokens,) = world.sum_counts([count_tokens(microbatches)])
        step = TrainingStep(engine, number, {world.rank: microbatches}, tokens, labelled=not on_policy)

        outcome = self.guard.run(step, self.history)
        if outcome.diagnosis is not None:
            with world.watchdog.paused():
                notes |= self.recorder.record(step, outcome, state.weights_version)
        lr = self.optimizing.lr
        self._is_updating = True
        if outcome.update:
            self.optimizing.update(outcome.metrics.grad_norm)
            state.healthy_cursors.append(state.cursor)
        self.optimizing.advance()
        state.step, state.cursor = number, cursor
        seconds = time.perf_counter() - started
        target = outcome.rollback_to
        if target is None and number == self.total_steps and outcome.stop_reason is None:
            target = self.guard.check_final_weights(self.history)
        if target is not None:
            with world.watchdog.paused():
                state.roll_back(target, self._best_steps())
            notes["rolled_back_to"] = target
        self._is_updating = False

        self.metrics_logger.step(
            {"step": number, **outcome.metrics._asdict(), "lr": lr, "skipped": not outcome.update}
            | {"epoch": cursor.epoch, "seconds": seconds, "tokens_per_second": tokens / seconds}
            | {"peak_memory_gib": peak_memory_gib(world.device), **notes}
        )
        if tokens == 0:
            logger.warning(f"step {number} has no supervised token, so it makes no update.")
        if outcome.is_new_normal:
            logger.warning(
                f"by step {number} the spikes have lasted, yet the weights and the teacher still do well on earlier "
                "batches. So the data has changed, and steps like these are trained on from now on."
            )
        return outcome

    def _validate(self) -> None:
        items, step = self.data.validation, self.state.step
        if items is None or self.metrics_logger.has_validation(step):
            return
        losses = mean_losses(
            self.engine,
            lambda: self.loader.batch_sampler.all_microbatches(items),
            self.guard.mode,
            "Validating",
            should_stop=lambda: self._poll()[0] != 0,
        )
        if losses is not None:
            self.metrics_logger.validation({"step": step} | {f"val_{name}": x for name, x in losses.items()})

    def _poll(self) -> tuple[int, bool]:
        """The stop signal, or 0, and whether a save is due by time. All ranks get the same answer."""
        minutes = self.config.save_every_n_minutes
        is_time_up = minutes is not None and time.monotonic() - self._last_save_time >= 60 * minutes
        signalled, time_up = self.world.sum_counts([self.stop.signal_number != 0, is_time_up])
        return max(self.world.gather(self.stop.signal_number)) if signalled else 0, time_up > 0

    def _is_worth_a_checkpoint(self, outcome: Outcome | None) -> bool:
        step = self.state.step
        # Before new data is trained on, so that a rollback from it would lose nothing earlier.
        is_turning_point = outcome is not None and (outcome.is_new_normal or outcome.rollback_to is not None)
        return is_turning_point or step in self._best_steps() or _is_due(step, self.config.save_every_n_steps)

    def _best_steps(self) -> list[int]:
        """The trained checkpoint with the best validation loss, if there is one."""
        best = best_validation([line for line in self.metrics_logger.validations if line["step"] > 0])
        return [] if best is None else [best["step"]]

    def _save(self, wait: bool) -> None:
        state, self._last_save_time = self.state, time.monotonic()
        is_good = state.needs_saving and self.history.is_good()
        with self.world.watchdog.paused():
            if state.needs_saving:
                self.metrics_logger.sync()
                state.start_save(is_good, self._best_steps())
                self.world.barrier()  # An emergency save must find this write begun on every rank.
            if wait:
                if name := state.non_finite_tensor():
                    state.finish_save(must_succeed=False)
                    raise UserError(
                        f"No model is saved: {name} is not finite. Lower optimizer.lr. {state.how_to_go_on()}"
                    )
                state.finish_save(must_succeed=True)

    def _emergency_save(self) -> None:
        state = self.state
        with suppress(UserError):  # The failed write has been warned of, and must not hide the first error.
            state.finish_save(must_succeed=False)
            is_consistent = not (self._is_updating or self.history.holds_earlier_weights)
            if state.all_ranks_can_save(is_consistent) and state.needs_saving:
                self.metrics_logger.sync()
                state.start_save(
                    is_good=False, keep=self._best_steps()
                )  # There is no memory to score it with.
                state.finish_save(must_succeed=True)
                logger.info(f"Saved {state.checkpoints.path(state.step)}.")

    def _stop_error(self, outcome: Outcome) -> UserError:
        assert outcome.diagnosis is not None
        folder = self.recorder.last_folder
        advice = "Lower optimizer.lr." if outcome.rollback_to is not None else "Remove the cause if you can."
        return UserError(
            f"The guard stopped the run at step {self.state.step}: {outcome.stop_reason}.\n"
            f"{outcome.diagnosis.verdict}\n"
            + (f"To find out more: tt-ext replay {shlex.quote(str(folder))}\n" if folder else "")
            + f"The healthy weights are saved. {advice} {self.state.how_to_go_on()}"
        )


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0

"""The training loop: steps, validation, checkpoints, and the ways in which a run ends."""

import dataclasses
import itertools
import math
import shlex
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tt_ext.attention.tiles import DTYPES
from tt_ext.checkpoint.folder import Checkpoints
from tt_ext.checkpoint.resume_point import ResumePoint, settings_to_keep
from tt_ext.checkpoint.state import TrainState, saving_on_out_of_memory
from tt_ext.data.identity import Comparison
from tt_ext.data.loader import Cursor, DataLoader, DistributedBatchSampler
from tt_ext.errors import UserError
from tt_ext.generation.interface import StudentGenerator
from tt_ext.guard.hooks import StepHook
from tt_ext.guard.incidents import IncidentWriter
from tt_ext.guard.policy import Guard, Outcome
from tt_ext.models.identity import identify
from tt_ext.report.metrics import Line, MetricsFile, MetricsLogger
from tt_ext.report.outcome import Criterion, since_baseline
from tt_ext.report.run_record import RunRecord, changes_objective, changes_validation
from tt_ext.runtime.device import peak_flops, peak_memory_gib, versions
from tt_ext.runtime.exits import Stopped, StopRequest
from tt_ext.runtime.logging import logger
from tt_ext.teacher.interface import TeacherUnavailable
from tt_ext.teacher.routing import to_record
from tt_ext.training.best_checkpoint import BestCheckpoint
from tt_ext.training.best_metric import AnswerMetric, check_applies, validations_since_best
from tt_ext.training.calibration import Calibration
from tt_ext.training.callbacks import Callbacks
from tt_ext.training.diagnostics import DiagnosableStep, record_incident
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.prefetch import StepPrefetcher, UnavailableToAllRanks, wait_for_teacher
from tt_ext.training.run import Run
from tt_ext.training.validation import validation_losses
from tt_ext.training.weight_history import CheckpointHistory

FIRST_EARLY_SAVE = 32  # and then at each power of two, until `save_every_n_steps`


class Trainer:
    def __init__(
        self,
        run: Run,
        checkpoints: Checkpoints,
        resume_point: ResumePoint | None,
        record: RunRecord,
        generator: StudentGenerator,
        criterion: Criterion | None = None,
        answer_metric: AnswerMetric | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        """`criterion` is that of `metric_for_best_model`. `answer_metric` gives its value, unless that is a loss."""
        if criterion is not None and run.data.validation is None and run.data.validation_prompts is None:
            raise UserError(
                "metric_for_best_model and early_stopping_patience need a validation, but no held-out row can be "
                "validated on. Give val_data rows of its own, with answers."
            )
        self.run, self.record, self.criterion, self.answer_metric = run, record, criterion, answer_metric
        self.callbacks = Callbacks(callbacks, run.world)
        self.config, self.world = config, world = run.config, run.world
        self.output_dir = checkpoints.folder.parent

        batch_sampler = DistributedBatchSampler(config.batch_size, world.rank, world.size)
        shuffle_seed = run.seed if config.shuffle else None
        self.loader = DataLoader(
            run.data.train,
            batch_sampler,
            config.gradient_accumulation_steps,
            shuffle_seed,
            config.max_steps_per_epoch,
        )
        data = resume_point.compare_data(run.data) if resume_point else Comparison("same", "", Cursor(), True)
        self.total_steps = self._count_steps(resume_point.step if resume_point else 0, data.cursor)
        # A run keeps the schedule that it began with, and format versions 1 and 2 did not fit theirs.
        fits_warmup = resume_point is None or resume_point.state["run"].get("fits_warmup", False)
        rows = run.student.head_rows() if run.head_rows_lr_factor != 1 else None
        own_rates = [] if rows is None else [(rows, run.head_rows_lr_factor)]
        self.optimizer = ScheduledOptimizer(
            config, run.student.trainable().values(), self.total_steps, fits_warmup, own_rates
        )
        self.guard = Guard(config.guard, run.mode)
        # Taken now, since the files may change or go while the run lasts.
        known = resume_point.student if resume_point else None
        self.student_identity = identify(run.student.config, world, run.student.weights, known)
        identities = run.teachers.identities(world, record.earlier_teachers)
        self.teacher_identities = {name: one and one.to_json() for name, one in identities.items()}
        settings = settings_to_keep(config, run.student, run.seed)
        settings |= {"data": run.data.identity.to_json(), "student": self.student_identity.to_json()}
        settings |= {"revisions": run.revisions, "train_token_ids": run.train_token_ids}
        settings |= {"fits_warmup": fits_warmup, "head_rows_lr_factor": run.head_rows_lr_factor}
        settings["attention"] = {role: backend.name for role, backend in run.attention.items()}
        settings["gpu"] = run.gpu.name if run.gpu else "CPU"
        self.state = TrainState(
            checkpoints,
            config.keep_last_n_checkpoints,
            run.student,
            self.optimizer.optimizer,
            self.guard,
            settings,
        )
        if resume_point is not None:
            self.state.resume(resume_point, data.cursor)
            self.optimizer.advance(self.state.step)
        changes = record.start(self._describe(), self.state.step, data)
        self._first_stage = config.on_policy.first_stage(self.total_steps)
        self._validates_on_samples = run.data.validation_prompts is not None or bool(
            config.on_policy.start or config.on_policy.divergence
        )
        self._needs_new_baseline = changes_validation(changes, self._validates_on_samples)
        if changes_objective(changes):
            self.guard.forget_losses()

        teachers = {
            name: {
                "teacher": self.teacher_identities[name],
                "vocabulary_cut": one.vocab.shared_vocab_size,
                "end_tokens": dataclasses.asdict(one.end_tokens),
            }
            for name, one in run.teachers.items()
        }
        self.incidents = IncidentWriter(
            self.output_dir,
            world,
            config.guard.max_incident_gb,
            run.tokenizer.decode,
            {"student": self.student_identity.to_json(), **to_record(teachers)},
        )
        has_samples = world.is_main and self.state.step > 0 and config.on_policy.fraction > 0
        lines = MetricsFile(self.output_dir).read() if has_samples else []
        self.rollouts = Rollouts(run, generator, (line for line in lines if line["step"] <= self.state.step))
        self.history = CheckpointHistory(run, self.loader, self.state, self.rollouts)
        stored = resume_point.state.get("best") if resume_point else None
        self.best = BestCheckpoint(self.history, stored, record.step_of_exports, criterion, self._first_stage)
        self._metric_error: UserError | None = None
        self.why_stopped_early: str | None = None
        if self.config.early_stopping_patience and 0 < self.state.step < self.total_steps:
            earlier = world.on_main(
                lambda: [x for x in MetricsFile(self.output_dir).read() if "val_loss" in x]
            )
            earlier = [line for line in earlier if line["step"] <= self.state.step]
            if reason := self._why_out_of_patience(record.comparable(earlier, self._validates_on_samples)):
                self._end_early(reason)
        is_on_policy = partial(config.on_policy.is_due, total_steps=self.total_steps)
        self.prefetcher = StepPrefetcher(run, self.loader, self.total_steps, is_on_policy)
        self._calibration = Calibration(run)
        self.stop = StopRequest()
        if self.rollouts.remote:
            self.rollouts.remote.should_stop = self._is_signalled
        self._last_incident: Path | None = None
        self._last_save_time = time.monotonic()
        self._is_updating = False

    def train(self, extra_hooks: Sequence[StepHook] = ()) -> None:
        """Returns after the last step is saved. Any other ending raises, after saving what can be saved."""
        run, state = self.run, self.state
        task = f"Distilling {run.teachers.label} into" if self.config.has_teacher else "Fine-tuning"
        logger.info(
            f"{task} {run.student.weights.name}: "
            f"{sum(parameter.numel() for parameter in self.optimizer.parameters):,} trained parameters, "
            f"{self.total_steps:,} steps, on {self.world.size} x {self.world.device.type}."
        )
        on_policy = self.config.on_policy
        if on_policy.fraction and not on_policy.num_due(self.total_steps, self.total_steps):
            logger.warning(
                f"none of the {self.total_steps:,} steps is on-policy, since too few follow on_policy.start. Lower "
                "that, or raise on_policy.fraction or the number of steps."
            )
        elif state.step < self._first_stage:
            logger.info(f"The steps up to {self._first_stage:,} are off-policy.")
        self.metrics = MetricsLogger(
            self.config, self.output_dir, self.world, state.step, self.total_steps, self.record.tracker_id
        )
        if self._needs_new_baseline:
            self.best.start_anew(
                since_baseline(self.metrics.validations), Criterion.of_run(self.record.earlier)
            )
        self.metrics.validations = self.record.comparable(
            self.metrics.validations, self._validates_on_samples
        )
        try:
            with self.metrics, self.stop.listening(), closing(self.prefetcher):
                try:
                    self._loop(extra_hooks)
                except TeacherUnavailable as error:
                    if self.world.size > 1 and not isinstance(error, UnavailableToAllRanks):
                        raise  # The other ranks may be inside a collective, and would never join the save.
                    raise self._save_without_teacher(error) from error
        finally:
            self.record.conclude(state.step, self.guard, self.metrics.validations)

    def _loop(self, extra_hooks: Sequence[StepHook]) -> None:
        state, outcome = self.state, None
        with saving_on_out_of_memory(self.world, self._emergency_save) as mark_updated:
            while True:
                mark_updated()
                is_last = state.step >= self.total_steps
                is_stopped = outcome is not None and outcome.stop_reason is not None
                is_first = state.step in (0, self._first_stage) or self._needs_new_baseline
                if is_last or is_first or _is_due(state.step, self.config.run_val_every_n_steps):
                    self._validate()
                signal_number, is_time_up, has_news = self._poll()
                error, wants_stop = self._hear_callbacks() if has_news else (None, False)
                if not (is_last or is_stopped or error or self._metric_error or signal_number):
                    reason = self._why_out_of_patience(self.metrics.validations)
                    if reason := reason or ("a callback has asked for it" if wants_stop else None):
                        self._end_early(reason)
                        continue  # As the last step, it is validated and saved.
                error = error or self._metric_error
                is_ending = is_last or is_stopped or signal_number != 0 or error is not None
                if is_ending or is_time_up or self._is_worth_a_checkpoint(outcome):
                    self._save(wait=is_ending)
                if outcome is not None and is_stopped:
                    raise self._stop_error(outcome)
                if signal_number:
                    raise Stopped(f"Stopped after step {state.step}. {state.resume_hint()}", signal_number)
                if error is not None:
                    raise UserError(
                        f"{error}\nThe run stopped after step {state.step}, and no training is lost. "
                        f"{state.resume_hint()}"
                    ) from error.__cause__
                if is_last:
                    return
                self._calibration.before_step(self.guard)
                outcome = self._train_step(extra_hooks)

    def _hear_callbacks(self) -> tuple[UserError | None, bool]:
        """Rank 0's error, and whether it wants to stop, on every rank."""
        own = self.callbacks
        message, wants_stop = self.world.on_main(lambda: (own.error and str(own.error), own.wants_stop))
        return own.error or (UserError(message) if message else None), wants_stop

    def _why_out_of_patience(self, validations: Sequence[Line]) -> str | None:
        """It goes by the validations alone, so that all ranks and a resume agree."""
        criterion, patience = self.criterion, self.config.early_stopping_patience
        if criterion is None or patience is None:
            return None
        # A first stage that has stopped improving is no reason to leave out the second.
        validations = [line for line in validations if line["step"] >= self._first_stage]
        if (count := validations_since_best(criterion, validations)) < patience:
            return None
        return f"{criterion.name.removeprefix('val_')} has not improved in {count:,} validation(s)"

    def _end_early(self, reason: str) -> None:
        logger.info(f"The run ends at step {self.state.step:,} of {self.total_steps:,}: {reason}.")
        self.total_steps, self.why_stopped_early = self.state.step, reason
        self.record.end_early(self.state.step, reason)

    def _train_step(self, extra_hooks: Sequence[StepHook]) -> Outcome:
        state, world, started = self.state, self.world, time.perf_counter()
        number = state.step + 1
        world.watchdog.progress(f"step {number}")
        data = self.prefetcher.take(number, state.cursor)
        microbatches, next_cursor = data.microbatches, data.next_cursor
        notes: dict[str, Any] = {}
        if is_on_policy := data.batches is None:
            microbatches, counts = self.rollouts.replace_answers(number, microbatches, self.guard.mode)
            notes = {"on_policy": True, **counts}
        for hook in self.run.hooks:
            microbatches = hook.before_step(number, world.rank, microbatches)
        prefetched = data.batches if microbatches is data.microbatches else None
        if prefetched is None:
            self.run.teachers.prefetch(number, list(itertools.chain(*microbatches)))
        coming = self.prefetcher.on_policy_data(number + 1, next_cursor)
        self.rollouts.start_ahead(number + 1, coming, self.guard.mode)
        tokens = wait_for_teacher(self.run, number, microbatches, self._is_signalled)
        by_rank = {world.rank: microbatches}
        step = DiagnosableStep(
            self.run, number, by_rank, tokens, not is_on_policy, cursor=state.cursor, extra_hooks=extra_hooks
        )
        if prefetched is not None:
            step.host_batches[world.rank] = prefetched.result()

        outcome = self.guard.run(step, self.history)  # This runs the forward and backward passes.
        if outcome.diagnosis is not None:
            with world.watchdog.paused():
                folder = record_incident(self.incidents, step, outcome, state.weights_version)
            self._last_incident, notes["incident"] = folder or self._last_incident, outcome.diagnosis.cause
        if (
            tokens
            and (num_aligned := self.run.teachers.num_aligned(list(itertools.chain(*microbatches))))
            is not None
        ):
            notes["aligned"] = world.sum_counts([num_aligned])[0] / tokens
        self.run.teachers.release(number)
        # Samples of weights that are rolled back must not be trained on.
        self.rollouts.finish_ahead(
            outcome.rollback_to is None and outcome.stop_reason is None, self.guard.mode
        )
        notes |= self.rollouts.remote.take_metrics() if self.rollouts.remote else {}

        lr_factor = self.config.on_policy.lr_factor if is_on_policy else 1.0
        lr, self._is_updating = self.optimizer.lr * lr_factor, True
        if outcome.update:
            self.optimizer.update(outcome.metrics.grad_norm, lr_factor)
        self.optimizer.advance()
        state.step, state.cursor = number, next_cursor
        seconds = time.perf_counter() - started
        if (target := self._rollback_target(outcome)) is not None:
            with world.watchdog.paused():
                state.roll_back(target, self._best_steps())
            notes["rolled_back_to"] = target
        self._is_updating = False

        line = (
            {"step": number, **outcome.metrics.to_json(), "lr": lr, "skipped": not outcome.update}
            | {"epoch": next_cursor.epoch, "seconds": seconds, "tokens_per_second": tokens / seconds}
            | self._throughput(step.flops, seconds)
            | {"peak_memory_gib": peak_memory_gib(world.device), **notes}
        )
        self.metrics.step(line)
        self.callbacks.call("on_step", line)
        if tokens == 0:
            logger.warning(f"step {number} has no supervised token, so it makes no update.")
        if outcome.is_new_normal:
            logger.warning(
                f"by step {number} the spikes have lasted, yet the weights and the teacher still do well on earlier "
                "batches. Most likely the data has changed, so steps like these are trained on from now on."
            )
        return outcome

    def _throughput(self, flops: float, seconds: float) -> dict[str, float]:
        """For one rank, on average. The listed peaks are for half precision, so an fp32 run has no `mfu`."""
        run = self.run
        achieved = flops / seconds / self.world.size
        peak = peak_flops(run.gpu) if run.compute_dtype.itemsize == 2 else None
        return {"tflops": achieved / 1e12} | ({} if peak is None else {"mfu": achieved / peak})

    def _rollback_target(self, outcome: Outcome) -> int | None:
        if (
            outcome.rollback_to is None
            and outcome.stop_reason is None
            and self.state.step == self.total_steps
        ):
            return self.guard.check_final_weights(self.history)
        return outcome.rollback_to

    def _count_steps(self, step: int, cursor: Cursor) -> int:
        config = self.config
        if config.epochs is None and config.max_steps is not None:
            return config.max_steps
        by_epochs = step + self.loader.steps_left(cursor, config.epochs or 1, at_most=config.max_steps)
        return min(by_epochs, config.max_steps or by_epochs)

    def _describe(self) -> dict[str, Any]:
        """The description of the run that run.json stores."""
        run = self.run
        teachers = {
            name: {
                "teacher_identity": self.teacher_identities[name],
                "top_k": one.backend.num_top_tokens,
                "servers": one.backend.server_fingerprints(),
            }
            for name, one in run.teachers.items()
        }
        return {
            "student": run.student.weights.name,
            "teacher": run.teachers.label,
            "student_identity": self.student_identity.to_json(),
            **to_record(teachers),
            "seed": run.seed,
            "ranks": self.world.size,
            "total_steps": self.total_steps,
            "data": run.data.summary,
            "validation": [
                x.digest for x in (run.data.validation, run.data.validation_prompts) if x is not None
            ],
            "config": run.config.stored,
            "dtype": next(name for name, dtype in DTYPES.items() if dtype == run.compute_dtype),
            "versions": versions(self.world.device),
            "revisions": run.revisions,
            "fp8": run.fp8_report,
            "packed": run.packed,
            **({"best_metric": dataclasses.asdict(self.criterion)} if self.criterion else {}),
        }

    def _validate(self) -> None:
        step = self.state.step
        if self.metrics.has_validation(step):
            return
        losses = validation_losses(
            self.run,
            self.loader.batch_sampler,
            self.rollouts,
            self.guard.mode,
            should_stop=lambda: self._poll()[0] != 0,
            is_signalled=self._is_signalled,
        )
        if losses is None:
            return
        line: dict[str, Any] = {"step": step} | {f"val_{name}": x for name, x in losses.items()}
        if self.criterion is not None and not self._add_metric(self.criterion, line):
            return
        line |= {"new_baseline": True} if self._needs_new_baseline else {}
        self.metrics.validation(line, (self.criterion or Criterion()).name)
        self._needs_new_baseline = False
        self.callbacks.call("on_validation", line)

    def _add_metric(self, criterion: Criterion, line: Line) -> bool:
        """False if the run is about to stop. A resume then makes this validation again."""
        is_first = not self.metrics.validations
        if (metric := self.answer_metric) is not None:
            # Weights that are not finite are the guard's to deal with.
            can_answer = is_first or math.isfinite(
                line["val_class_loss" if "val_class_loss" in line else "val_loss"]
            )
            try:
                value = metric.score(self.run, self.guard.mode, self._is_signalled) if can_answer else None
            except UserError as error:
                if not self.state.step:
                    raise
                self._metric_error = error
                return False
            if value is None and self._poll()[0]:
                return False
            line[criterion.name] = value
        if is_first:
            check_applies(criterion, line)
        return True

    def _is_signalled(self) -> bool:
        """On this rank alone."""
        return self.stop.signal_number != 0

    def _poll(self) -> tuple[int, bool, bool]:
        """The stop signal or 0, whether a save is due by time, and whether a callback has raised. All ranks agree."""
        minutes = self.config.save_every_n_minutes
        is_time_up = minutes is not None and time.monotonic() - self._last_save_time >= 60 * minutes
        has_news = self.callbacks.wants_stop or self.callbacks.error is not None
        signalled, time_up, news = self.world.sum_counts([self.stop.signal_number != 0, is_time_up, has_news])
        return max(self.world.gather(self.stop.signal_number)) if signalled else 0, time_up > 0, news > 0

    def _is_worth_a_checkpoint(self, outcome: Outcome | None) -> bool:
        step = self.state.step
        # Save after a rollback, and when the guard accepts a data shift, so a later rollback loses little.
        is_turning_point = outcome is not None and (outcome.is_new_normal or outcome.rollback_to is not None)
        # A divergence before the first routine save would otherwise cost the whole run so far.
        every = self.config.save_every_n_steps
        is_early = (
            self.config.guard.enabled
            and every is not None
            and FIRST_EARLY_SAVE <= step < every
            and step.bit_count() == 1
        )
        return is_turning_point or is_early or step in self._best_steps() or _is_due(step, every)

    def _best_steps(self) -> list[int]:
        return self.best.steps_to_keep(self.metrics.validations)

    def _save(self, wait: bool, can_score: bool = True) -> None:
        state, self._last_save_time = self.state, time.monotonic()
        is_good = can_score and state.needs_saving and self.guard.is_worth_keeping(self.history)
        if state.needs_saving and not wait:
            self.best.score_before_saving()
        with self.world.watchdog.paused():
            if state.needs_saving:
                self.metrics.sync()
                state.start_save(is_good, self._best_steps(), self.best.to_json())
                self.world.barrier()  # An emergency save must find this write begun on every rank.
            if wait:
                if name := state.non_finite_tensor():
                    state.finish_save(must_succeed=False)
                    raise UserError(
                        f"No model is saved: {name} is not finite. Lower optimizer.lr. {state.resume_hint()}"
                    )
                state.finish_save(must_succeed=True)

    def _save_without_teacher(self, error: TeacherUnavailable) -> Exception:
        """Every rank has this error. Saves the last completed step, and returns what to end the run with."""
        state = self.state
        if self.history.holds_earlier_weights:
            state.finish_save(must_succeed=False)
        else:
            self._save(wait=True, can_score=False)
        if signal_number := self._poll()[0]:
            return Stopped(f"Stopped after step {state.step}. {state.resume_hint()}", signal_number)
        return TeacherUnavailable(f"{error}\nThe run stopped after step {state.step}. {state.resume_hint()}")

    def _emergency_save(self) -> None:
        state = self.state
        with suppress(UserError):  # A failed write logs its own warning, and must not hide the OOM error.
            self.run.student.abandon_pass()
            state.finish_save(must_succeed=False)
            is_consistent = not (self._is_updating or self.history.holds_earlier_weights)
            if state.all_ranks_can_save(is_consistent) and state.needs_saving:
                self.metrics.sync()
                # It is not marked good, since there is no memory to score it with.
                state.start_save(is_good=False, keep=self._best_steps(), best=self.best.to_json())
                state.finish_save(must_succeed=True)
                logger.info(f"Saved {state.checkpoints.path(state.step)}.")

    def _stop_error(self, outcome: Outcome) -> UserError:
        assert outcome.diagnosis is not None
        folder = self._last_incident
        advice = "Lower optimizer.lr." if outcome.rollback_to is not None else "Remove the cause if you can."
        return UserError(
            f"The guard stopped the run at step {self.state.step}: {outcome.stop_reason}.\n"
            f"{outcome.diagnosis.verdict}\n"
            + (f"To find out more: tt-ext replay {shlex.quote(str(folder))}\n" if folder else "")
            + f"The healthy weights are saved. {advice} {self.state.resume_hint()}"
        )


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step > 0 and step % every == 0

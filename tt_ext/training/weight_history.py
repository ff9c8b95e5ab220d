"""Scores the current weights and earlier checkpoints, so that the guard can tell if training diverged."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from tt_ext.checkpoint.state import TrainState
from tt_ext.data.loader import DataLoader, Microbatches
from tt_ext.data.samples import Document, without_prompts
from tt_ext.guard.divergence import Losses, ReferenceStep, Score
from tt_ext.runtime import sharding
from tt_ext.runtime.device import largest_magnitude
from tt_ext.runtime.execution_mode import safe_mode
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.prefetch import wait_for_teacher, with_teacher_outputs
from tt_ext.training.run import Run
from tt_ext.training.step import TrainingStep
from tt_ext.training.validation import mean_losses, with_samples

_NEWEST_CHECKPOINTS = 3  # scored beside the last good one and the initial weights
_PROMPTS_PER_STEP = 6  # on each rank, so that those of all reference steps are sampled in about one batch
_TEACHER_TOLERANCE = 0.1  # relative; far above what kernels that are not deterministic cause


class CheckpointHistory:
    """Implements `WeightHistory`."""

    def __init__(self, run: Run, loader: DataLoader, state: TrainState, rollouts: Rollouts) -> None:
        self.run, self.loader, self.state, self.rollouts = run, loader, state, rollouts
        self.holds_earlier_weights = False  # True while the student must not be saved
        self._teachers_at_start = self._probe_teachers() if run.config.guard.enabled else []

    def score_current(self, steps: Sequence[ReferenceStep], whole_steps: bool = False) -> Score:
        largest = max(
            largest_magnitude(sharding.local(parameter)) for parameter in self.state.trainable.values()
        )
        unanswered = [step for step in steps if not self._has_labels(step)]
        prompts = [self.loader.take(step.cursor)[0][0][:_PROMPTS_PER_STEP] for step in unanswered]
        sampled = with_samples(self.rollouts, prompts, self.state.guard.mode) if unanswered else []
        samples = dict(zip(unanswered, sampled, strict=True))
        losses = [
            self._losses_on_samples(samples[step]) if step in samples else self._losses_on(step, whole_steps)
            for step in steps
        ]
        return Score(losses, max(self.run.world.gather(largest)))

    def score_earlier(self, steps: Sequence[ReferenceStep]) -> dict[int, Score]:
        state, checkpoints, world = self.state, self.state.checkpoints, self.run.world
        with world.watchdog.paused():
            state.finish_save(must_succeed=False)
            candidates = world.on_main(
                lambda: {*checkpoints.steps()[-_NEWEST_CHECKPOINTS:], checkpoints.last_good_step() or 0, 0}
            )
            current = {name: sharding.local(p).to("cpu", copy=True) for name, p in state.trainable.items()}
            self.holds_earlier_weights, scores = True, {}
            for number in sorted(candidates):
                if number and (cause := checkpoints.damage(number)):
                    checkpoints.set_aside(number, cause)
                    continue
                state.load_weights(number, with_optimizer=False)
                scores[number] = self.score_current(steps)
            for name, parameter in state.trainable.items():
                sharding.local(parameter).copy_(current[name])
            self.holds_earlier_weights = False
        return scores

    def step_on(self, reference: ReferenceStep, number: int) -> TrainingStep:
        world, (microbatches, _) = self.run.world, self.loader.take(reference.cursor)
        if has_labels := self._has_labels(reference):
            microbatches = without_prompts(microbatches)
        else:
            microbatches = with_samples(self.rollouts, microbatches, self.state.guard.mode)
        # Under the number of the step that is being judged, so that the trainer releases these outputs too.
        self.run.teachers.prefetch(number, [doc for documents in microbatches for doc in documents])
        tokens = wait_for_teacher(self.run, number, microbatches)
        return TrainingStep(self.run, number, {world.rank: microbatches}, tokens, has_labels)

    def has_teacher_changed(self) -> bool:
        if not self._teachers_at_start:
            return False
        pairs = zip(self._teachers_at_start, self._probe_teachers(), strict=True)
        has_changed = any((now - before).norm() > _TEACHER_TOLERANCE * before.norm() for before, now in pairs)
        return any(self.run.world.gather(has_changed))

    def _has_labels(self, step: ReferenceStep) -> bool:
        return not step.on_samples and self.loader.has_answers(step.cursor)

    def _losses_on(self, step: ReferenceStep, whole_step: bool) -> Losses:
        microbatches = without_prompts(self.loader.take(step.cursor)[0])
        losses = self._mean_losses(microbatches if whole_step else [next(filter(None, microbatches), [])])
        config = self.run.config
        # The score is compared with training losses, and on-policy steps have no class loss.
        loss = config.kd_ratio * losses["kd_loss"] if config.on_policy.is_every_step else losses["loss"]
        return Losses(loss, losses["class_loss"])

    def _losses_on_samples(self, samples: list[Document]) -> Losses:
        """The KD loss stands in for the class loss: diverged weights can be very sure of their own samples."""
        kd_loss = self._mean_losses([samples], on_samples=True)["kd_loss"]
        return Losses(self.run.config.kd_ratio * kd_loss, kd_loss)

    def _mean_losses(self, microbatches: Microbatches, on_samples: bool = False) -> dict[str, float]:
        batches = partial(with_teacher_outputs, self.run, microbatches)
        losses = mean_losses(
            self.run, batches, self.state.guard.mode, "Scoring the weights", on_samples=on_samples
        )
        assert losses is not None
        return losses

    def _probe_teachers(self) -> list[Tensor]:
        run = self.run
        return run.teachers.probe(run.data.train.corpus, run.world.device, safe_mode(run.mode))

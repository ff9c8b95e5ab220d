"""Scores the current weights and earlier checkpoints, so that the guard can tell if training diverged."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tt_ext.checkpoint.state import TrainState
from tt_ext.data.batch import Batch
from tt_ext.data.loader import DataLoader, Microbatches
from tt_ext.data.samples import Document, document, without_prompts
from tt_ext.generation.rollouts import Rollouts
from tt_ext.guard.divergence import Losses, ReferenceStep, Score
from tt_ext.losses.objective import HiddenStates
from tt_ext.runtime import sharding
from tt_ext.runtime.device import largest_magnitude
from tt_ext.runtime.execution_mode import safe_mode
from tt_ext.teacher.views import unwrapped
from tt_ext.training.prefetch import wait_for_teacher, with_teacher_outputs
from tt_ext.training.setup import Run
from tt_ext.training.step import TrainingStep
from tt_ext.training.validation import mean_losses, with_samples

_NEWEST_CHECKPOINTS = 3  # scored beside the last good one and the initial weights
_PROMPTS_PER_STEP = 6  # on each rank, so that those of all reference steps are sampled in about one batch
_TEACHER_PROBE_TOKENS = 32
_TEACHER_TOLERANCE = 0.1  # relative; far above what kernels that are not deterministic cause


class CheckpointHistory:
    """Implements `WeightHistory`."""

    def __init__(self, run: Run, loader: DataLoader, state: TrainState, rollouts: Rollouts) -> None:
        self.run, self.loader, self.state, self.rollouts = run, loader, state, rollouts
        self.holds_earlier_weights = False  # True while the student must not be saved
        self._teacher_at_start = self._probe_teacher() if run.config.guard.enabled else None

    def score_current(self, steps: Sequence[ReferenceStep], whole_steps: bool = False) -> Score:
        largest = max(
            largest_magnitude(sharding.local(parameter)) for parameter in self.state.trainable.values()
        )
        unanswered = [step for step in steps if not self.loader.has_answers(step.cursor)]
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
        if has_labels := self.loader.has_answers(reference.cursor):
            microbatches = without_prompts(microbatches)
        else:
            microbatches = with_samples(self.rollouts, microbatches, self.state.guard.mode)
        # Under the number of the step that is being judged, so that the trainer releases these outputs too.
        self.run.teacher.prefetch(number, [doc for documents in microbatches for doc in documents])
        tokens = wait_for_teacher(self.run, number, microbatches)
        return TrainingStep(self.run, number, {world.rank: microbatches}, tokens, has_labels)

    def has_teacher_changed(self) -> bool:
        before, now = self._teacher_at_start, self._probe_teacher()
        if before is None or now is None:
            return False
        return any(self.run.world.gather(bool((now - before).norm() > _TEACHER_TOLERANCE * before.norm())))

    def _losses_on(self, step: ReferenceStep, whole_step: bool) -> Losses:
        microbatches = without_prompts(self.loader.take(step.cursor)[0])
        losses = self._mean_losses(microbatches if whole_step else [next(filter(None, microbatches), [])])
        config = self.run.config
        # The score is compared with training losses, and on-policy steps have no class loss.
        loss = config.kd_ratio * losses["kd_loss"] if config.on_policy.fraction == 1 else losses["loss"]
        return Losses(loss, losses["class_loss"])

    def _losses_on_samples(self, samples: list[Document]) -> Losses:
        """The KD loss stands in for the class loss: diverged weights can be very sure of their own samples."""
        kd_loss = self._mean_losses([samples])["kd_loss"]
        return Losses(self.run.config.kd_ratio * kd_loss, kd_loss)

    def _mean_losses(self, microbatches: Microbatches) -> dict[str, float]:
        batches = partial(with_teacher_outputs, self.run, microbatches)
        losses = mean_losses(self.run, batches, self.state.guard.mode, "Scoring the weights")
        assert losses is not None
        return losses

    @torch.no_grad()
    def _probe_teacher(self) -> Tensor | None:
        """The teacher's hidden states for a fixed text. None for a cached teacher, which has checksums."""
        run = self.run
        if run.teacher.model is None:
            return None
        tokens = run.data.train.corpus[0].for_teacher.tokens[:_TEACHER_PROBE_TOKENS]
        batch = Batch.of([document(tokens, [True] * len(tokens))], run.world.device)
        output = unwrapped(run.teacher).output(batch, safe_mode(run.mode))
        assert isinstance(output, HiddenStates)
        return output.hidden.float()

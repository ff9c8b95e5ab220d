"""Scores the current weights and earlier checkpoints, so that the guard can tell if training diverged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tt_ext.checkpoint.state import TrainState
from tt_ext.data.batch import Batch
from tt_ext.data.loader import DataLoader
from tt_ext.data.samples import document
from tt_ext.distributed import shards
from tt_ext.guard.divergence import Losses, ReferenceStep, Score
from tt_ext.losses.objective import HiddenStates
from tt_ext.training.setup import Run
from tt_ext.training.step import TrainingStep, count_tokens
from tt_ext.training.validation import mean_losses
from tt_ext.utils.execution_mode import safe_mode
from tt_ext.utils.tensors import largest_magnitude

_NEWEST_CHECKPOINTS = 3  # scored beside the last good one and the initial weights
_TEACHER_PROBE_TOKENS = 32
_TEACHER_TOLERANCE = 0.1  # relative; far above what kernels that are not deterministic cause


class CheckpointHistory:
    """Implements `WeightHistory`."""

    def __init__(self, run: Run, loader: DataLoader, state: TrainState) -> None:
        self.run, self.loader, self.state = run, loader, state
        self.holds_earlier_weights = False  # True while the student must not be saved
        self._teacher_at_start = self._probe_teacher() if run.config.guard.enabled else None

    def score_current(self, steps: Sequence[ReferenceStep], whole_steps: bool = False) -> Score:
        largest = max(
            largest_magnitude(shards.local(parameter)) for parameter in self.state.trainable.values()
        )
        return Score(
            [self._losses_on(step, whole_steps) for step in steps], max(self.run.world.gather(largest))
        )

    def score_earlier(self, steps: Sequence[ReferenceStep]) -> dict[int, Score]:
        state, checkpoints, world = self.state, self.state.checkpoints, self.run.world
        with world.watchdog.paused():
            state.finish_save(must_succeed=False)
            candidates = world.on_main(
                lambda: {*checkpoints.steps()[-_NEWEST_CHECKPOINTS:], checkpoints.last_good_step() or 0, 0}
            )
            current = {name: shards.local(p).to("cpu", copy=True) for name, p in state.trainable.items()}
            self.holds_earlier_weights, scores = True, {}
            for number in sorted(candidates):
                if number and (cause := checkpoints.damage(number)):
                    checkpoints.set_aside(number, cause)
                    continue
                state.load_weights(number, with_optimizer=False)
                scores[number] = self.score_current(steps)
            for name, parameter in state.trainable.items():
                shards.local(parameter).copy_(current[name])
            self.holds_earlier_weights = False
        return scores

    def step_on(self, reference: ReferenceStep, number: int) -> TrainingStep:
        world, (microbatches, _) = self.run.world, self.loader.take(reference.cursor)
        (tokens,) = world.sum_counts([count_tokens(microbatches)])
        return TrainingStep(self.run, number, {world.rank: microbatches}, tokens, has_labels=True)

    def has_teacher_changed(self) -> bool:
        before, now = self._teacher_at_start, self._probe_teacher()
        if before is None or now is None:
            return False
        return any(self.run.world.gather(bool((now - before).norm() > _TEACHER_TOLERANCE * before.norm())))

    def _losses_on(self, step: ReferenceStep, whole_step: bool) -> Losses:
        microbatches = self.loader.take(step.cursor)[0][: None if whole_step else 1]
        losses = mean_losses(self.run, lambda: microbatches, self.state.guard.mode, "Scoring the weights")
        assert losses is not None
        config = self.run.config
        # The score is compared with training losses, and on-policy steps have no class loss.
        loss = config.kd_ratio * losses["kd_loss"] if config.on_policy.fraction == 1 else losses["loss"]
        return Losses(loss, losses["class_loss"])

    @torch.no_grad()
    def _probe_teacher(self) -> Tensor | None:
        """The teacher's hidden states for a fixed text. None for a cached teacher, which has checksums."""
        run = self.run
        if run.teacher.model is None:
            return None
        tokens = run.data.train.corpus[0].tokens[:_TEACHER_PROBE_TOKENS]
        batch = Batch.of([document(tokens, [True] * len(tokens))], run.world.device)
        output = run.teacher.output(batch, safe_mode(run.mode))
        assert isinstance(output, HiddenStates)
        return output.hidden.float()

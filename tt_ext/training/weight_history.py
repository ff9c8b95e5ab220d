"""Scores the current and earlier weights on recently healthy batches, for the guard."""

from collections.abc import Sequence

from tt_ext.checkpoint.state import TrainState
from tt_ext.data.loader import Cursor, DataLoader
from tt_ext.distributed import shards
from tt_ext.guard.divergence import Score
from tt_ext.training.setup import Run
from tt_ext.training.validation import mean_losses
from tt_ext.utils.tensors import largest_magnitude

_NEWEST_CHECKPOINTS = 3  # scored beside the last good one and the initial weights


class CheckpointHistory:
    """Implements `WeightHistory`."""

    def __init__(self, run: Run, loader: DataLoader, state: TrainState) -> None:
        self.run, self.loader, self.state = run, loader, state
        self.holds_earlier_weights = False  # True while the student must not be saved

    def score_current(self) -> Score:
        return self._score(self._cursors())

    def score_earlier(self) -> dict[int, Score]:
        with self.state.world.watchdog.paused():
            return self._score_earlier()

    def _score_earlier(self) -> dict[int, Score]:
        state, checkpoints = self.state, self.state.checkpoints
        state.finish_save(must_succeed=False)
        candidates = state.world.on_main(
            lambda: {*checkpoints.steps()[-_NEWEST_CHECKPOINTS:], checkpoints.last_good_step() or 0, 0}
        )
        current = {name: shards.local(p).to("cpu", copy=True) for name, p in state.trainable.items()}
        self.holds_earlier_weights, scores = True, {}
        for step in sorted(candidates):
            if step and (cause := checkpoints.damage(step)):
                checkpoints.set_aside(step, cause)
                continue
            state.load_weights(step, with_optimizer=False)
            scores[step] = self.score_current()
        for name, parameter in state.trainable.items():
            shards.local(parameter).copy_(current[name])
        self.holds_earlier_weights = False
        return scores

    def is_good(self) -> bool:
        """Do the weights score about as well as at the run's best? It takes one step's forward passes."""
        guard = self.state.guard
        return not guard.config.enabled or guard.trend.is_near_lowest(self._score(self._cursors()[:1]))

    def _cursors(self) -> list[Cursor]:
        # Checkpoints of format version 1 list no healthy steps. The run's first step stands in.
        return list(self.state.healthy_cursors) or [Cursor()]

    def _score(self, cursors: Sequence[Cursor]) -> Score:
        batches = [documents for cursor in cursors for documents in self.loader.take(cursor)[0]]
        losses = mean_losses(self.run, lambda: batches, self.state.guard.mode, "Scoring the weights")
        assert losses is not None
        config = self.run.config
        # The score is compared with training losses, and on-policy steps have no class loss.
        loss = config.kd_ratio * losses["kd_loss"] if config.on_policy.fraction == 1 else losses["loss"]
        own = max(largest_magnitude(shards.local(parameter)) for parameter in self.state.trainable.values())
        return Score(loss, losses["class_loss"], max(self.state.world.gather(own)))

"""Chooses the step to export: the last, unless it is clearly worse than an earlier one.

A difference in `val_loss` is only a reason to look. It may be noise, and it scores the given answers even where the
run trains on its own samples. So the checkpoints are scored again on the run's objective, and compared document by
document.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tt_ext.data.loader import DistributedBatchSampler, Microbatches
from tt_ext.data.samples import without_prompts
from tt_ext.guard.divergence import ReferenceStep, exceeds
from tt_ext.report.metrics import Line
from tt_ext.report.outcome import best_validation
from tt_ext.training.prefetch import with_teacher_outputs
from tt_ext.training.validation import loss_sums, with_samples
from tt_ext.training.weight_history import CheckpointHistory

_MAX_PACKS = 128  # of each validation set
_FEW_PACKS = 32  # With fewer, each document is scored alone, so that there are enough to estimate the noise.
_MAX_CHECKPOINTS = 10
# A smaller rise is not worth giving up the last weights for, however certain it is.
_MIN_SHARE, _MIN_NATS = 0.01, 0.002
# The 99th percentile of Student's t, by degrees of freedom.
_T_99 = {1: 31.82, 2: 6.96, 3: 4.54, 4: 3.75, 5: 3.36, 7: 3.0, 10: 2.76, 15: 2.6, 30: 2.46}


@dataclass(frozen=True)
class Objective:
    """One checkpoint's score. For each pack or document, the sum of its token losses and their number, in each term."""

    sums: np.ndarray  # [packs, terms]; the terms are the given answers and the student's samples
    tokens: np.ndarray  # the same shape
    weights: np.ndarray  # [terms]

    @property
    def loss(self) -> float:
        loss = float(self.weights @ self._means)
        return loss if math.isfinite(loss) else math.inf

    @property
    def _means(self) -> np.ndarray:
        return self.sums.sum(0) / self.tokens.sum(0).clip(min=1)

    @property
    def _deviations(self) -> np.ndarray:
        """What each pack adds to the error of `loss`, which is a ratio of sums (the delta method)."""
        return (self.sums - self._means * self.tokens) / self.tokens.sum(0).clip(min=1) @ self.weights

    def is_clearly_worse_than(self, other: "Objective") -> bool:
        if not _is_notably_above(self.loss, other.loss):
            return False
        if exceeds(self.loss, other.loss, None):
            return True
        count = int((self.tokens.sum(1) > 0).sum())
        if count < 2:
            return False
        error = math.sqrt(count / (count - 1) * np.square(self._deviations - other._deviations).sum())
        return self.loss - other.loss > _T_99[max(n for n in _T_99 if n < count)] * error


@dataclass(frozen=True)
class Choice:
    step: int | None  # None if every checkpoint is clearly worse than the start
    reason: str | None = None  # why it is not the last step


def choose_step(
    history: CheckpointHistory, validations: Sequence[Line], references: Sequence[ReferenceStep]
) -> Choice:
    """Leaves the student with the weights of the step that it returns. Every rank calls it, after the last save.

    With no validation data, the score is taken on the guard's `references`: batches from all over the run.
    """
    state = history.state
    last, checkpoints = state.step, state.checkpoints
    if not (
        _is_worse_in_validation(validations) if validations else _is_worse_in_training(history, references)
    ):
        return Choice(last)
    packs = _validation_packs(history) if validations else _training_packs(history, references)
    scores = {last: _score(history, packs)}

    def score(step: int) -> None:
        if step not in scores and not (step and checkpoints.damage(step)):
            with state.world.watchdog.paused():
                state.load_weights(step, with_optimizer=False)
            scores[step] = _score(history, packs)

    kept = [step for step in state.world.on_main(checkpoints.steps) if step < last]
    best = best_validation([line for line in validations if line["step"] in kept])
    others = kept[:: -math.ceil(len(kept) / _MAX_CHECKPOINTS) or None]
    for step in [0, *([best["step"]] if best else others)]:
        score(step)
    if any(map(scores[last].is_clearly_worse_than, scores.values())):
        for step in others:
            score(step)
    choice = _decide(scores, last, "the validation data" if validations else "a sample of its training data")
    with state.world.watchdog.paused():
        state.load_weights(choice.step or last, with_optimizer=False)
    return choice


def _decide(scores: dict[int, Objective], last: int, data: str) -> Choice:
    trained = sorted((step for step in scores if step), key=lambda step: (scores[step].loss, -step))
    usable = [step for step in trained if not scores[step].is_clearly_worse_than(scores[0])]
    if not usable:
        return Choice(
            None,
            f"training made the student worse. On {data}, its loss was {scores[0].loss:.4f} before training, and "
            f"is {scores[trained[0]].loss:.4f} at its best checkpoint, step {trained[0]:,}",
        )
    best = usable[0]
    if last in usable and not scores[last].is_clearly_worse_than(scores[best]):
        return Choice(last)
    return Choice(
        best,
        f"the last step is clearly worse. On {data}, the loss was {scores[0].loss:.4f} before training, "
        f"{scores[best].loss:.4f} at step {best:,}, and {scores[last].loss:.4f} at step {last:,}",
    )


def _is_notably_above(loss: float, reference: float) -> bool:
    return loss > reference + max(_MIN_NATS, _MIN_SHARE * abs(reference))


def _is_worse_in_validation(validations: Sequence[Line]) -> bool:
    best, loss = best_validation(validations), validations[-1]["val_loss"]
    # After a change of the objective, the validations before it are not here to say that the start was better.
    if validations[0]["step"] > 0 or best is None or loss is None or math.isnan(loss):
        return True
    return _is_notably_above(loss, best["val_loss"])


def _is_worse_in_training(history: CheckpointHistory, references: Sequence[ReferenceStep]) -> bool:
    """Than before the first update, or than in the middle of the run, on that step's own batches."""
    known = [step for step in references if step.losses is not None]
    if not known:  # An on-policy step's samples are gone.
        return bool(references)
    steps = list(dict.fromkeys([known[0], known[(len(known) - 1) // 2]]))
    scores = history.score_current(steps, whole_steps=True).by_batch
    return any(
        step.losses is not None and _is_notably_above(now.loss, step.losses.loss)
        for now, step in zip(scores, steps, strict=True)
    )


def _validation_packs(history: CheckpointHistory) -> Microbatches:
    """This rank's part of packs that are the same for any number of ranks."""
    data, world = history.run.data, history.run.world
    sampler = DistributedBatchSampler(1, world.rank, world.size)
    packs: Microbatches = []
    for dataset in (data.validation, data.validation_prompts):
        if dataset is not None:
            packs += sampler.microbatches(
                dataset, range(0, len(dataset), math.ceil(len(dataset) / _MAX_PACKS))
            )
    return _split_if_few(history, packs)


def _training_packs(history: CheckpointHistory, references: Sequence[ReferenceStep]) -> Microbatches:
    return _split_if_few(history, [history.loader.take(step.cursor)[0][0] for step in references])


def _split_if_few(history: CheckpointHistory, packs: Microbatches) -> Microbatches:
    world = history.run.world
    if world.sum_counts([sum(map(bool, packs))])[0] >= _FEW_PACKS:
        return packs
    alone = [[doc] for doc in itertools.chain(*packs)]
    # FSDP needs as many micro-batches on every rank.
    return alone + [[] for _ in range(max(world.gather(len(alone))) - len(alone))]


def _score(history: CheckpointHistory, packs: Microbatches) -> Objective:
    run, mode = history.run, history.state.guard.mode
    ratio, documents = run.config.kd_ratio, list(itertools.chain(*packs))
    total, prompts = run.world.sum_counts([len(documents), sum(doc.is_prompt for doc in documents)])
    sampled = max(run.config.on_policy.fraction, prompts / total)
    weights, sums, tokens = np.array([1 - sampled, sampled]), *np.zeros((2, len(packs), 2))
    for term in np.flatnonzero(weights):
        batches = with_samples(history.rollouts, packs, mode) if term else without_prompts(packs)
        rows = loss_sums(run, partial(with_teacher_outputs, run, batches), mode, "Comparing checkpoints")
        assert rows is not None
        class_sums, kd_sums, tokens[:, term] = rows.cpu().numpy().T
        sums[:, term] = (ratio * kd_sums if ratio else 0) + (0 if term else (1 - ratio) * class_sums)
        # Where only the teacher fails, the pack says nothing about the student.
        failed = np.isfinite(class_sums) & ~np.isfinite(sums[:, term])
        sums[failed, term] = tokens[failed, term] = 0
    by_rank = run.world.gather((sums, tokens))
    all_sums, all_tokens = (np.concatenate(parts) for parts in zip(*by_rank, strict=True))
    return Objective(all_sums, all_tokens, weights)

"""Scores weights on the run's own objective, pack by pack, so that two checkpoints can be told apart from noise."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from tt_ext.data.loader import Cursor, DistributedBatchSampler, Microbatches
from tt_ext.data.samples import without_prompts
from tt_ext.guard.divergence import exceeds
from tt_ext.training.prefetch import with_teacher_outputs
from tt_ext.training.validation import loss_sums, with_samples
from tt_ext.training.weight_history import CheckpointHistory

_FEW_PACKS = 32  # With fewer, each document is scored alone, so that there are enough to estimate the noise.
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
        if not is_notably_above(self.loss, other.loss):
            return False
        if exceeds(self.loss, other.loss, None):
            return True
        count = int((self.tokens.sum(1) > 0).sum())
        if count < 2:
            return False
        error = math.sqrt(count / (count - 1) * np.square(self._deviations - other._deviations).sum())
        return self.loss - other.loss > _T_99[max(n for n in _T_99 if n < count)] * error


def is_notably_above(loss: float, reference: float) -> bool:
    return loss > reference + max(_MIN_NATS, _MIN_SHARE * abs(reference))


def validation_packs(history: CheckpointHistory, limit: int) -> Microbatches:
    """This rank's part of up to `limit` packs of each validation set. They are the same for any number of ranks."""
    data, world = history.run.data, history.run.world
    sampler = DistributedBatchSampler(1, world.rank, world.size)
    packs: Microbatches = []
    for dataset in (data.validation, data.validation_prompts):
        if dataset is not None:
            packs += sampler.microbatches(dataset, range(0, len(dataset), math.ceil(len(dataset) / limit)))
    return packs


def training_packs(history: CheckpointHistory, limit: int) -> Microbatches:
    """Up to `limit` micro-batches for this rank, spread over what the first epoch has trained on."""
    loader, cursor = history.loader, history.state.cursor
    trained = len(loader.dataset) if cursor.epoch else cursor.consumed
    stride = max(loader.batch_sampler.batch_size * loader.batch_sampler.ranks, math.ceil(trained / limit))
    return [loader.take(Cursor(0, start))[0][0] for start in range(0, trained, stride)]


def split_if_few(history: CheckpointHistory, packs: Microbatches) -> Microbatches:
    world = history.run.world
    if world.sum_counts([sum(map(bool, packs))])[0] >= _FEW_PACKS:
        return packs
    alone = [[doc] for doc in itertools.chain(*packs)]
    # FSDP needs as many micro-batches on every rank.
    return alone + [[] for _ in range(max(world.gather(len(alone))) - len(alone))]


def score(history: CheckpointHistory, packs: Microbatches) -> Objective:
    """Of the weights that the student holds. Every rank calls it, and gets the same."""
    run, mode = history.run, history.state.guard.mode
    ratio, documents = run.config.kd_ratio, list(itertools.chain(*packs))
    total, prompts = run.world.sum_counts([len(documents), sum(doc.is_prompt for doc in documents)])
    sampled = max(run.config.on_policy.fraction, prompts / max(1, total))
    weights, sums, tokens = np.array([1 - sampled, sampled]), *np.zeros((2, len(packs), 2))
    for term in np.flatnonzero(weights):
        batches = with_samples(history.rollouts, packs, mode) if term else without_prompts(packs)
        rows = loss_sums(run, partial(with_teacher_outputs, run, batches), mode, "Scoring a checkpoint")
        assert rows is not None
        class_sums, kd_sums, tokens[:, term] = rows.cpu().numpy().T
        sums[:, term] = (ratio * kd_sums if ratio else 0) + (0 if term else (1 - ratio) * class_sums)
        # Where only the teacher fails, the pack says nothing about the student.
        failed = np.isfinite(class_sums) & ~np.isfinite(sums[:, term])
        sums[failed, term] = tokens[failed, term] = 0
    by_rank = run.world.gather((sums, tokens))
    all_sums, all_tokens = (np.concatenate(parts) for parts in zip(*by_rank, strict=True))
    return Objective(all_sums, all_tokens, weights)

"""Keeps the checkpoints that may be a run's best, and chooses the step to export: the last, unless it is clearly worse.

Weights are scored on the objective that the run ends on, pack by pack, so that a difference can be told from noise.

A difference in `val_loss` is only a reason to look. It may be noise, and it scores the given answers even where the
run trains on its own samples. So the checkpoints are scored again, and compared pack by pack.

With `metric_for_best_model`, that metric alone decides.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tt_ext.data.loader import Cursor, DistributedBatchSampler, Microbatches
from tt_ext.data.samples import without_prompts
from tt_ext.guard.divergence import exceeds
from tt_ext.report.metrics import Line
from tt_ext.report.outcome import Criterion, best_validation
from tt_ext.runtime.logging import logger
from tt_ext.training.best_metric import LOSS_TERM
from tt_ext.training.collapse import MANY_LOOPS
from tt_ext.training.prefetch import with_teacher_outputs
from tt_ext.training.validation import loss_sums, with_samples
from tt_ext.training.weight_history import CheckpointHistory

_FEW_PACKS = 32  # With fewer, each document is scored alone, so that there are enough to estimate the noise.
# A smaller rise is not worth giving up the last weights for, however certain it is.
_MIN_SHARE, _MIN_NATS = 0.01, 0.002
_LOOPS_Z_SCORE = 3
_LOOPS_ADVANTAGE = 2.0  # nats by which loops may be easier to predict than a sound model's samples
# The 99th percentile of Student's t, by degrees of freedom.
_T_99 = {1: 31.82, 2: 6.96, 3: 4.54, 4: 3.75, 5: 3.36, 7: 3.0, 10: 2.76, 15: 2.6, 30: 2.46}


@dataclass(frozen=True)
class Objective:
    """One checkpoint's score. For each pack or document, the sum of its token losses and their number, in each term."""

    sums: np.ndarray  # [packs, terms]; the terms are the given answers and the student's samples
    tokens: np.ndarray  # the same shape
    weights: np.ndarray  # [terms]
    samples: int = 0
    loops: int = 0  # of the samples

    @property
    def loss(self) -> float:
        loss = float(self.weights @ np.where(self.weights > 0, self._means, 0))
        return loss if math.isfinite(loss) else math.inf

    @property
    def _means(self) -> np.ndarray:
        return self.sums.sum(0) / self.tokens.sum(0).clip(min=1)

    @property
    def _deviations(self) -> np.ndarray:
        """What each pack adds to the error of `loss`, which is a ratio of sums (the delta method)."""
        return (self.sums - self._means * self.tokens) / self.tokens.sum(0).clip(min=1) @ self.weights

    def loops_more_than(self, other: "Objective") -> bool:
        if not (self.samples and other.samples):
            return False
        pooled = (self.loops + other.loops) / (self.samples + other.samples)
        error = math.sqrt(pooled * (1 - pooled) * (1 / self.samples + 1 / other.samples))
        excess = self.loops / self.samples - other.loops / other.samples
        return excess >= MANY_LOOPS and excess > _LOOPS_Z_SCORE * error

    def _is_destroyed_beside(self, looping: "Objective") -> bool:
        """Noise does not loop either. Its loss is far too high on its samples, and on any given answers too."""
        if self.loss <= looping.loss + _LOOPS_ADVANTAGE:
            return False
        return not self.tokens[:, 0].any() or exceeds(self._means[0], looping._means[0], None)

    def is_clearly_worse_than(self, other: "Objective") -> bool:
        # A loop is easy to predict, so the loss would prefer it.
        if self.loops_more_than(other):
            return True
        if other.loops_more_than(self):
            return self._is_destroyed_beside(other)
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


def score(history: CheckpointHistory, packs: Microbatches, with_answers: bool = False) -> Objective:
    """Of the weights that the student holds. Every rank calls it, and gets the same.

    `with_answers` scores the given answers even if they have no weight.
    """
    run, mode = history.run, history.state.guard.mode
    ratio, documents = run.config.kd_ratio, list(itertools.chain(*packs))
    total, prompts = run.world.sum_counts([len(documents), sum(doc.is_prompt for doc in documents)])
    sampled = max(run.config.on_policy.fraction, prompts / max(1, total))
    weights, sums, tokens = np.array([1 - sampled, sampled]), *np.zeros((2, len(packs), 2))
    loops: list[bool] = []
    for term in np.flatnonzero([weights[0] or (with_answers and prompts < total), weights[1]]):
        batches = with_samples(history.rollouts, packs, mode) if term else without_prompts(packs)
        if term:
            loops = list(map(history.rollouts.loops, itertools.chain(*batches), documents))
        rows = loss_sums(
            run,
            partial(with_teacher_outputs, run, batches),
            mode,
            "Scoring a checkpoint",
            on_samples=bool(term),
        )
        assert rows is not None
        class_sums, kd_sums, tokens[:, term] = (
            rows[name].cpu().numpy() for name in ("class_loss", "kd_loss", "tokens")
        )
        sums[:, term] = (ratio * kd_sums if ratio else 0) + (0 if term else (1 - ratio) * class_sums)
        # Where only the teacher fails, the pack says nothing about the student.
        failed = np.isfinite(class_sums) & ~np.isfinite(sums[:, term])
        sums[failed, term] = tokens[failed, term] = 0
    by_rank = run.world.gather((sums, tokens))
    all_sums, all_tokens = (np.concatenate(parts) for parts in zip(*by_rank, strict=True))
    return Objective(all_sums, all_tokens, weights, *run.world.sum_counts([len(loops), sum(loops)]))


_VALIDATION_PACKS, TRAINING_PACKS = 128, 16  # for a comparison
_MAX_CHECKPOINTS = 10
FEW_DOCUMENTS = 16  # With fewer, a validation loss that has not risen may be luck.
# Between validations, a checkpoint is scored on a few packs, so that the best is not deleted unseen.
SAMPLE_PACKS, STEPS_BETWEEN_SAMPLES = 8, 32


@dataclass(frozen=True)
class Choice:
    step: int | None  # None if every checkpoint is clearly worse than the start
    reason: str | None = None  # why it is not the last step
    is_asked_for: bool = False  # by `metric_for_best_model`


class BestCheckpoint:
    """Every rank has one, and makes the same calls."""

    def __init__(
        self,
        history: CheckpointHistory,
        stored: dict[str, Any] | None,
        exported: int | None,
        criterion: Criterion | None = None,
        first_stage: int = 0,
    ) -> None:
        """`stored` is a checkpoint's `to_json`, and `exported` the step of an earlier export.

        The checkpoint that ends the off-policy `first_stage` is kept, in case the on-policy steps do harm.
        """
        self.history, self.state, self._exported = history, history.state, exported
        self._criterion, self._first_stage = criterion, first_stage
        stored = stored or {"earlier": [], "lowest": None, "scored_at": 0}
        self._earlier: list[int] = stored["earlier"]  # the best by measures that the run has since changed
        self._lowest: dict[str, Any] | None = stored["lowest"]  # the step and loss of the best sample score
        self._scored_at: int = stored["scored_at"]
        self._loaded: int | None = None  # the step whose weights the student holds, if not those of training
        held_out = history.run.data.validation, history.run.data.validation_prompts
        self._validation_documents = sum(len(each.corpus) for each in held_out if each is not None)

    def to_json(self) -> dict[str, Any]:
        return {"earlier": self._earlier, "lowest": self._lowest, "scored_at": self._scored_at}

    def steps_to_keep(self, validations: Sequence[Line]) -> list[int]:
        return self._steps_to_keep(validations, self._criterion)

    def _steps_to_keep(self, validations: Sequence[Line], criterion: Criterion | None) -> list[int]:
        best = best_validation([line for line in validations if line["step"] > 0], criterion)
        steps = {*self._earlier, self._exported, *(each["step"] for each in (best, self._lowest) if each)}
        steps |= {self._first_stage} if self._first_stage <= self.state.step else set()
        return sorted(filter(None, steps))

    def start_anew(self, earlier_validations: Sequence[Line], earlier_criterion: Criterion | None) -> None:
        """For when later losses cannot be compared with earlier ones. The best so far stay, for the last comparison."""
        self._earlier, self._lowest = self._steps_to_keep(earlier_validations, earlier_criterion), None

    def score_before_saving(self) -> None:
        run, step = self.history.run, self.state.step
        validates_seldom = (run.config.run_val_every_n_steps or math.inf) > STEPS_BETWEEN_SAMPLES
        is_due = step >= self._scored_at + STEPS_BETWEEN_SAMPLES
        if self._validation_documents and validates_seldom and is_due and self._criterion is None:
            loss, self._scored_at = self._sample_loss(), step
            if loss < (self._lowest["loss"] if self._lowest else math.inf):
                self._lowest = {"step": step, "loss": loss}

    def choose(self, validations: Sequence[Line]) -> Choice:
        """Call it after the last save. It leaves the student with the weights of the step that it returns."""
        may_loop = self.state.world.on_main(lambda: self.history.rollouts.monitor.many_loop)
        if (criterion := self._criterion) is not None:
            # A loss prefers loops. A metric of the answers is the user's own measure of them.
            checks_loops = may_loop and LOSS_TERM.fullmatch(criterion.name.removeprefix("val_"))
            looping = self._looping_steps(validations) if checks_loops else []
            if chosen := self._choose_by(criterion, validations, looping):
                return chosen
        history, last = self.history, self.state.step
        likeliest, choice, doubt = self.steps_to_keep(validations), Choice(last), None
        if validations and (may_loop or self._is_worse_in_validation(validations)):
            scores = self._scores(validation_packs(history, _VALIDATION_PACKS), likeliest)
            choice, doubt = decide(scores, last, "the validation data"), _doubt(scores, last)
        # Where the validation documents cannot tell, harm that shows on the training data is no noise.
        has_few = not validations or self._validation_documents < FEW_DOCUMENTS
        if choice.step == last and (doubt or (has_few and (may_loop or self._is_worse_in_training()))):
            scores = self._scores(training_packs(history, TRAINING_PACKS), likeliest)
            choice = decide(scores, last, "a sample of its training data")
        if choice.step == last and doubt:
            logger.info(doubt)
        self._load(choice.step or last)
        return choice

    def _looping_steps(self, validations: Sequence[Line]) -> list[int]:
        scores = self._scores(
            validation_packs(self.history, _VALIDATION_PACKS), self.steps_to_keep(validations)
        )
        return _looping(scores)

    def _choose_by(
        self, criterion: Criterion, validations: Sequence[Line], looping: Sequence[int]
    ) -> Choice | None:
        """None if no intact checkpoint has a value, but for those that are `looping`."""
        state, name = self.state, criterion.name.removeprefix("val_")
        kept = state.world.on_main(state.checkpoints.trained_steps)
        lines = [line for line in validations if line["step"] in kept and line["step"] not in looping]
        while (best := best_validation(lines, criterion)) and (
            cause := state.checkpoints.damage(best["step"])
        ):
            logger.warning(
                f"the checkpoint of step {best['step']:,} is damaged ({cause}), so it is passed over."
            )
            lines.remove(best)
        if best is None and looping:
            return None
        if best is None:
            logger.warning(f"no checkpoint has a value of {name}, so the loss chooses the step to export.")
            return None
        step, value, first = best["step"], best[criterion.name], validations[0]
        if first["step"] == 0 and criterion.cost(first) <= criterion.cost(best):
            logger.warning(
                f"training did not improve {name}: it was {first[criterion.name]:.4f} before, and is {value:.4f} "
                "at best."
            )
        self._load(step)
        reason = f"it has the best {name} on the validation data, {value:.4f}"
        reason += (
            f", of the steps that do not repeat themselves as step {max(looping):,} does" if looping else ""
        )
        return Choice(step, None if step == state.step else reason, is_asked_for=not looping)

    def _scores(self, packs: Microbatches, likeliest: Sequence[int]) -> dict[int, Objective]:
        """By step: of the start, the last and the likeliest, and of the other checkpoints if the last is worse."""
        state, packs, last = self.state, split_if_few(self.history, packs), self.state.step
        kept = [step for step in state.world.on_main(state.checkpoints.trained_steps) if step < last]
        others = kept[:: -math.ceil(len(kept) / _MAX_CHECKPOINTS) or None]
        scores: dict[int, Objective] = {}
        with_answers = False

        def add(steps: Sequence[int]) -> None:
            for step in steps:
                if step not in scores and not (0 < step < last and state.checkpoints.damage(step)):
                    self._load(step)
                    scores[step] = score(self.history, packs, with_answers)

        add([last, 0, *([step for step in likeliest if step in kept] or others)])
        if any(one.loops_more_than(other) for one, other in itertools.permutations(scores.values(), 2)):
            steps, with_answers = list(scores), True
            scores.clear()
            add(steps)
        if any(map(scores[last].is_clearly_worse_than, scores.values())):
            add(others)
        return scores

    def _load(self, step: int) -> None:
        if step != (self.state.step if self._loaded is None else self._loaded):
            with self.state.world.watchdog.paused():
                self.state.load_weights(step, with_optimizer=False)
            self._loaded = step

    def _sample_loss(self) -> float:
        return score(self.history, validation_packs(self.history, SAMPLE_PACKS)).loss

    def _is_worse_in_validation(self, validations: Sequence[Line]) -> bool:
        best, loss = best_validation(validations), validations[-1]["val_loss"]
        # After a change of the objective, the validations before it are not here to say that the start was better.
        if validations[0]["step"] > 0 or best is None or loss is None or math.isnan(loss):
            return True
        if is_notably_above(loss, best["val_loss"]):
            return True
        return self._lowest is not None and is_notably_above(self._sample_loss(), self._lowest["loss"])

    def _is_worse_in_training(self) -> bool:
        """Than before the first update, or than in the middle of the run, on that step's own batches."""
        known = [step for step in self.state.guard.references.all() if step.losses is not None]
        # With no guard, or only on-policy steps, no loss is recorded. An earlier export is always compared.
        if not known or self._exported not in (None, self.state.step):
            return True
        steps = list(dict.fromkeys([known[0], known[(len(known) - 1) // 2]]))
        scores = self.history.score_current(steps, whole_steps=True).by_batch
        return any(
            step.losses is not None and is_notably_above(now.loss, step.losses.loss)
            for now, step in zip(scores, steps, strict=True)
        )


def _looping(scores: dict[int, Objective]) -> list[int]:
    """The trained steps that loop far more than one that is no worse than the start."""
    sound = [one for one in scores.values() if not one.is_clearly_worse_than(scores[0])]
    return [step for step in scores if step and any(map(scores[step].loops_more_than, sound))]


def decide(scores: dict[int, Objective], last: int, data: str) -> Choice:
    trained = sorted((step for step in scores if step), key=lambda step: (scores[step].loss, -step))
    usable = [step for step in trained if not scores[step].is_clearly_worse_than(scores[0])]
    usable = [step for step in usable if step not in _looping(scores)]

    def loops(step: int) -> str:
        return f"{scores[step].loops:,} of {scores[step].samples:,}"

    if not usable and scores[last].loops_more_than(scores[0]):
        return Choice(
            None,
            f"training made the student repeat itself. On {data}, {loops(0)} samples looped before training, and "
            f"{loops(last)} do at step {last:,}",
        )
    if not usable:
        return Choice(
            None,
            f"training made the student worse. On {data}, its loss was {scores[0].loss:.4f} before training, and "
            f"is {scores[trained[0]].loss:.4f} at its best checkpoint, step {trained[0]:,}",
        )
    best = usable[0]
    if last in usable and not scores[last].is_clearly_worse_than(scores[best]):
        return Choice(last)
    if scores[last].loops_more_than(scores[best]):
        return Choice(
            best,
            f"the last step repeats itself. On {data}, {loops(best)} samples loop at step {best:,}, and "
            f"{loops(last)} at step {last:,}",
        )
    return Choice(
        best,
        f"the last step is clearly worse. On {data}, the loss was {scores[0].loss:.4f} before training, "
        f"{scores[best].loss:.4f} at step {best:,}, and {scores[last].loss:.4f} at step {last:,}",
    )


def _doubt(scores: dict[int, Objective], last: int) -> str | None:
    lowest = min(scores, key=lambda step: scores[step].loss)
    if not is_notably_above(scores[last].loss, scores[lowest].loss):
        return None
    return (
        f"The last step is exported. Its loss on the validation data is {scores[last].loss:.4f}, against "
        f"{scores[lowest].loss:.4f} at step {lowest:,}, but that may be noise. More validation data would tell."
    )

"""Losses with no gradient: on the validation data, or on any given batches."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from tt_ext.data.batch import Batch, supervised_count
from tt_ext.data.loader import DistributedBatchSampler, Microbatches
from tt_ext.data.samples import Document
from tt_ext.losses.objective import LossWeights, mean_terms
from tt_ext.runtime.console import progress
from tt_ext.runtime.execution_mode import ExecutionMode, safe_mode
from tt_ext.training.on_policy import Rollouts
from tt_ext.training.prefetch import with_teacher_outputs
from tt_ext.training.run import Run
from tt_ext.training.step import compute_loss

_FIXED_STEP = 0  # Samples are seeded by their step. No training step has this number.
MICROBATCHES_PER_SAMPLING = 64  # A stop signal waits for no more than these.


def validation_losses(
    run: Run,
    batch_sampler: DistributedBatchSampler,
    rollouts: Rollouts,
    mode: ExecutionMode,
    should_stop: Callable[[], bool],
    is_signalled: Callable[[], bool],
) -> dict[str, float] | None:
    """None if there is nothing to validate on, or once `should_stop`. `is_signalled` asks only this rank.

    Prompts are scored by the KD loss on the student's samples, and add nothing to the class loss. Where on-policy steps
    have an objective of their own, `loss` is the one that the run ends on, from step 0, so that all can be compared.
    """
    answered, prompts = run.data.validation, run.data.validation_prompts
    ratio, on_policy = run.config.kd_ratio, run.config.on_policy

    def score(batches: Callable[[], Iterable[list[Document]]], on_samples: bool) -> dict[str, float] | None:
        return mean_losses(
            run,
            lambda: with_teacher_outputs(run, batches(), is_signalled),
            mode,
            "Validating",
            should_stop,
            on_samples,
        )

    losses: dict[str, float] = {}
    if answered is not None:
        if (on_answers := score(partial(batch_sampler.all_microbatches, answered), False)) is None:
            return None
        losses = on_answers
    to_answer = [x for x in (answered if on_policy.has_own_objective else None, prompts) if x is not None]
    if not to_answer:
        return losses or None

    remaining, samples = itertools.chain(*map(batch_sampler.all_microbatches, to_answer)), []
    while microbatches := list(itertools.islice(remaining, MICROBATCHES_PER_SAMPLING)):
        if should_stop():
            return None
        sampled = with_samples(rollouts, microbatches, mode)
        # Packing has left a prompt room for its sample, but an answered row only room for its answer.
        samples += (
            rollouts.in_batches(list(itertools.chain(*sampled))) if on_policy.has_own_objective else sampled
        )
    if (on_samples := score(lambda: samples, True)) is None:
        return None
    # Weighted by documents and not by tokens, so that the weights stay the same when the samples' length changes.
    num_answered, num_prompts = (0 if x is None else len(x.corpus) for x in (answered, prompts))
    share = num_prompts / (num_prompts + num_answered)
    by_teacher = {name: x for name, x in on_samples.items() if "/" in name}  # for those with no answered row
    if on_policy.has_own_objective:
        share, own = max(share, on_policy.fraction), on_samples["kd_loss"]
        loss = share * ratio * own + ((1 - share) * losses["loss"] if share < 1 else 0)
        return by_teacher | {"kd_loss": own} | losses | {"loss": loss, "on_policy_loss": own}
    kd_loss = share * on_samples["kd_loss"] + (1 - share) * losses.get("kd_loss", 0.0)
    loss = (1 - ratio) * losses.get("class_loss", 0.0) + ratio * kd_loss
    return by_teacher | losses | {"loss": loss, "kd_loss": kd_loss}


def with_samples(rollouts: Rollouts, microbatches: Microbatches, mode: ExecutionMode) -> Microbatches:
    """Each prompt with the student's answer, under seeds that never change. All ranks must call it.

    The micro-batches keep their size, since packing has left each prompt room for its answer.
    """
    samples = iter(rollouts.sample(_FIXED_STEP, list(itertools.chain(*microbatches)), mode))
    return [[next(samples) for _ in documents] for documents in microbatches]


def mean_losses(
    run: Run,
    batches: Callable[[], Iterable[list[Document]]],
    mode: ExecutionMode,
    description: str,
    should_stop: Callable[[], bool] = lambda: False,
    on_samples: bool = False,
) -> dict[str, float] | None:
    """The mean losses per supervised token, over all ranks. None as for `loss_sums`."""
    if (rows := loss_sums(run, batches, mode, description, should_stop, on_samples)) is None:
        return None
    totals = run.world.sum(torch.stack(list(rows.values()), dim=1).sum(0)).tolist()
    sums, ratio = dict(zip(rows, totals, strict=True)), run.config.kd_ratio
    tokens = sums.pop("tokens")
    return mean_terms({"loss": LossWeights(class_loss=1 - ratio, kd_loss=ratio).total(sums), **sums}, tokens)


def loss_sums(
    run: Run,
    batches: Callable[[], Iterable[list[Document]]],
    mode: ExecutionMode,
    description: str,
    should_stop: Callable[[], bool] = lambda: False,
    on_samples: bool = False,
) -> dict[str, Tensor] | None:
    """Each term's sums, and the supervised `tokens`, with an entry for each of this rank's micro-batches.

    Returns None once `should_stop` returns True, which it must do on all ranks at the same time.
    A result that is not finite is computed again in the safe mode, which is why `batches` is a function.
    """
    world, rows = run.world, []
    with run.student.evaluating():
        for documents in progress(description, iterable=batches(), leave=False, delay=2):
            if should_stop():
                return None
            world.watchdog.progress(description.lower())
            terms = compute_loss(
                run, Batch.of(documents, world.device), mode, LossWeights(0.0, 0.0), on_samples
            ).terms
            terms |= {"tokens": torch.full_like(terms["kd_loss"], supervised_count(documents))}
            rows.append(torch.stack(list(terms.values())))
    stacked = torch.stack(rows)
    if not math.isfinite(world.sum(stacked.sum(0)).sum().item()) and mode != safe_mode(mode):
        return loss_sums(run, batches, safe_mode(mode), description, should_stop, on_samples)
    return dict(zip(terms, stacked.T, strict=True))

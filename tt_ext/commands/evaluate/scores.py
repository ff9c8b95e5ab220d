"""Perplexity, KL and top-1 agreement over the supervised tokens, at temperature 1."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.loader import DistributedBatchSampler
from tt_ext.distributed.world import World
from tt_ext.losses.reference import Divergence, divergence_by_row
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.training.setup import Pair
from tt_ext.utils.console import progress

Scores = dict[str, dict[str, float]]
_CHUNK = 256


@torch.no_grad()
def score(pair: Pair, students: Mapping[str, Model], items: PackedDataset, world: World) -> Scores:
    """By name, the teacher last. It runs once for all of the students."""
    sums = torch.zeros(len(students) + 1, 4, dtype=torch.float64, device=world.device)
    batches = DistributedBatchSampler(pair.config.batch_size, world.rank, world.size).all_microbatches(items)
    with ExitStack() as stack:
        for student in students.values():
            stack.enter_context(student.evaluating())
        for documents in progress("Scoring", iterable=batches, leave=False, delay=2):
            batch = Batch.of(documents, world.device)
            teacher = pair.teacher.readout(batch, pair.mode)
            readouts = [student.readout(batch, pair.mode) for student in students.values()]
            for start in range(0, len(batch.targets), _CHUNK):
                rows = slice(start, start + _CHUNK)
                theirs = teacher.logits(rows).float()
                for number, readout in enumerate([*readouts, None]):
                    ours = readout.logits(rows).float() if readout else theirs
                    sums[number] += _sums(ours, theirs, batch.targets[rows], pair.fit.cut)
    totals = world.sum(sums)
    means = totals[:, :3] / totals[:, 3:]
    means[:, 0].exp_()
    return {
        name: dict(zip(("perplexity", "kl", "agreement"), row, strict=True))
        for name, row in zip([*students, "teacher"], means.tolist(), strict=True)
    }


def _sums(ours: Tensor, theirs: Tensor, targets: Tensor, cut: int | None) -> Tensor:
    columns = [
        F.cross_entropy(ours, targets, reduction="none"),
        divergence_by_row(ours, theirs, Divergence(vocabulary=cut)),
        ours[:, :cut].argmax(-1) == theirs[:, :cut].argmax(-1),
        torch.ones_like(targets),
    ]
    return torch.stack([column.sum(dtype=torch.float64) for column in columns])

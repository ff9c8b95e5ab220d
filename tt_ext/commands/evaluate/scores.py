"""Perplexity, KL and top-1 agreement over the supervised tokens, at temperature 1."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.loader import DistributedBatchSampler
from tt_ext.losses.objective import HiddenStates
from tt_ext.losses.reference import Divergence, divergence_by_token
from tt_ext.models.interface import CausalLM, forward
from tt_ext.training.setup import Run
from tt_ext.utils.console import progress

Scores = dict[str, dict[str, float]]
_CHUNK_SIZE = 256


@torch.no_grad()
def score(run: Run, students: Mapping[str, CausalLM], dataset: PackedDataset) -> Scores:
    """By name, the teacher last. The teacher runs once for all of the students."""
    world = run.world
    sums = torch.zeros(len(students) + 1, 4, dtype=torch.float64, device=world.device)
    batches = DistributedBatchSampler(run.config.batch_size, world.rank, world.size).all_microbatches(dataset)
    with ExitStack() as stack:
        for student in students.values():
            stack.enter_context(student.evaluating())
        for documents in progress("Scoring", iterable=batches, leave=False, delay=2):
            batch = Batch.of(documents, world.device)
            teacher = run.teacher.output(batch, run.mode)
            assert isinstance(teacher, HiddenStates)
            outputs = [forward(student, batch, run.mode) for student in students.values()]
            for start in range(0, len(batch.targets), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                teacher_logits = teacher.logits(chunk).float()
                for index, output in enumerate([*outputs, None]):
                    logits = output.logits(chunk).float() if output else teacher_logits
                    sums[index] += _sums(
                        logits, teacher_logits, batch.targets[chunk], run.vocab.shared_vocab_size
                    )
    totals = world.sum(sums)
    means = totals[:, :3] / totals[:, 3:]
    means[:, 0].exp_()
    return {
        name: dict(zip(("perplexity", "kl", "agreement"), values, strict=True))
        for name, values in zip([*students, "teacher"], means.tolist(), strict=True)
    }


def _sums(logits: Tensor, teacher_logits: Tensor, targets: Tensor, shared_vocab_size: int | None) -> Tensor:
    """Of the cross-entropy, the KL and the agreement, and then the number of tokens."""
    by_token = [
        F.cross_entropy(logits, targets, reduction="none"),
        divergence_by_token(logits, teacher_logits, Divergence(shared_vocab_size=shared_vocab_size)),
        logits[:, :shared_vocab_size].argmax(-1) == teacher_logits[:, :shared_vocab_size].argmax(-1),
        torch.ones_like(targets),
    ]
    return torch.stack([values.sum(dtype=torch.float64) for values in by_token])

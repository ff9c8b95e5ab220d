"""Perplexity, KL and top-1 agreement over the supervised tokens, at temperature 1."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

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
    """By name, the teacher last. It runs once for all of the students. With no teacher there is only perplexity."""
    world, has_teacher = run.world, run.config.has_teacher
    names = [*students, "teacher"] if has_teacher else list(students)
    columns = ("perplexity", "kl", "agreement") if has_teacher else ("perplexity",)
    sums = torch.zeros(len(names), len(columns) + 1, dtype=torch.float64, device=world.device)
    batches = DistributedBatchSampler(run.config.batch_size, world.rank, world.size).all_microbatches(dataset)
    with ExitStack() as stack:
        for student in students.values():
            stack.enter_context(student.evaluating())
        for documents in progress("Scoring", iterable=batches, leave=False, delay=2):
            batch = Batch.of(documents, world.device)
            teacher = run.teacher.output(batch, run.mode)
            assert isinstance(teacher, HiddenStates | None)
            outputs = [forward(student, batch, run.mode) for student in students.values()]
            for start in range(0, len(batch.targets), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                teacher_logits = None if teacher is None else teacher.logits(chunk).float()
                sums_of = partial(_sums, teacher_logits, batch.targets[chunk], run.vocab.shared_vocab_size)
                for index, output in enumerate(outputs):
                    sums[index] += sums_of(output.logits(chunk).float())
                if teacher_logits is not None:
                    sums[-1] += sums_of(teacher_logits)
    totals = world.sum(sums)
    means = totals[:, :-1] / totals[:, -1:]
    means[:, 0].exp_()
    return {
        name: dict(zip(columns, values, strict=True))
        for name, values in zip(names, means.tolist(), strict=True)
    }


def _sums(
    teacher_logits: Tensor | None, targets: Tensor, shared_vocab_size: int | None, logits: Tensor
) -> Tensor:
    """Of the cross-entropy, then of the KL and the agreement if there is a teacher, and last the number of tokens."""
    by_token = [F.cross_entropy(logits, targets, reduction="none")]
    if teacher_logits is not None:
        by_token += [
            divergence_by_token(logits, teacher_logits, Divergence(shared_vocab_size=shared_vocab_size)),
            logits[:, :shared_vocab_size].argmax(-1) == teacher_logits[:, :shared_vocab_size].argmax(-1),
        ]
    return torch.stack([values.sum(dtype=torch.float64) for values in (*by_token, torch.ones_like(targets))])

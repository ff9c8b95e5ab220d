"""Perplexity, KL and top-1 agreement over the supervised tokens, at temperature 1."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.answers.trained_run import Evaluation
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import PackedDataset
from tt_ext.data.loader import DistributedBatchSampler
from tt_ext.data.samples import Document
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import HiddenStates, LossWeights, Segment, as_segments
from tt_ext.losses.reference import Divergence, divergence_by_token
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.console import progress
from tt_ext.training.prefetch import with_teacher_outputs

Scores = dict[str, dict[str, float]]
_CHUNK_SIZE = 256


def why_no_kl(run: Evaluation) -> str | None:
    """Why the teacher's distribution cannot be compared with the student's, if it cannot."""
    return next(filter(None, (one.backend.why_only_top_k() for one in run.teachers.values())), None)


@torch.no_grad()
def score(run: Evaluation, students: Mapping[str, CausalLM], dataset: PackedDataset) -> Scores:
    """By name, the teacher last. It runs once for all of the students. Without its logits there is only perplexity."""
    world, is_aligned = run.world, not all(one.has_student_tokenizer for one in run.teachers.values())
    has_teacher = run.teachers.exist and why_no_kl(run) is None
    names, columns = list(students), ["perplexity"]
    if has_teacher and is_aligned:  # The teacher predicts other tokens, so only the aligned KL is defined.
        columns += ["kl"]
    elif has_teacher:
        names, columns = [*names, "teacher"], [*columns, "kl", "agreement"]
    sums = torch.zeros(len(names), len(columns) + 1, dtype=torch.float64, device=world.device)
    sampler = DistributedBatchSampler(run.config.batch_size, world.rank, world.size)
    batches: Iterable[list[Document]] = sampler.all_microbatches(dataset)
    if has_teacher:
        batches = with_teacher_outputs(run, batches)
    with ExitStack() as stack:
        for student in students.values():
            stack.enter_context(student.evaluating())
        for documents in progress("Scoring", iterable=batches, leave=False, delay=2):
            batch = Batch.of(documents, world.device)
            segments = (
                run.teachers.segments(batch, run.mode) if has_teacher else as_segments(None, batch.targets)
            )
            outputs = [forward(student, batch, run.mode) for student in students.values()]
            if has_teacher and is_aligned:
                sums += torch.stack([_aligned_sums(output, segments, batch.targets) for output in outputs])
                continue
            for segment in segments:
                teacher, first, end = segment.output, segment.tokens.start, segment.tokens.stop
                assert isinstance(teacher, HiddenStates | None)
                for start in range(first, end, _CHUNK_SIZE):
                    chunk = slice(start, min(start + _CHUNK_SIZE, end))
                    own = slice(start - first, chunk.stop - first)
                    teacher_logits = None if teacher is None else teacher.logits(own).float()
                    sums_of = partial(_sums, teacher_logits, batch.targets[chunk], segment.shared_vocab_size)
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


def _aligned_sums(student: HiddenStates, segments: list[Segment], targets: Tensor) -> Tensor:
    """Of the cross-entropy and of the forward KL as training computes it, and the number of tokens."""
    terms = FusedObjective(Divergence())(student, segments, targets, LossWeights(0.0, 0.0)).terms
    return torch.stack([terms["class_loss"], terms["kd_loss"], terms["kd_loss"].new_tensor(len(targets))])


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

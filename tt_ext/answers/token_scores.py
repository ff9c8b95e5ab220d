"""How well a model predicts the held-out answers: perplexity, KL and top-1 agreement, at temperature 1."""

import math
from collections.abc import Iterable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus, PackedDataset
from tt_ext.data.loader import DistributedBatchSampler
from tt_ext.data.samples import Document
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import HiddenStates, LossWeights, Segment, as_segments
from tt_ext.losses.reference import Divergence, divergence_by_token
from tt_ext.models.interface import CausalLM, forward
from tt_ext.runtime.console import progress
from tt_ext.training.prefetch import with_teacher_outputs
from tt_ext.training.run import Models

RowSums = dict[str, dict[str, float]]
"""By a row's origin: its supervised `tokens`, and over those the sums of `loss` and perhaps `kl` and `agreement`."""

_CHUNK_SIZE = 256


def why_no_kl(run: Models) -> str | None:
    """Why the teachers' distributions cannot be compared with the student's, if they cannot."""
    return next(filter(None, (one.backend.why_only_top_k() for one in run.teachers.values())), None)


def is_aligned(run: Models) -> bool:
    """If so, a teacher predicts other tokens, and only the KL of `teacher_alignment` is defined."""
    return not all(one.has_student_tokenizer for one in run.teachers.values())


@torch.no_grad()
def row_sums(run: Models, model: CausalLM | None, corpus: Corpus) -> RowSums:
    """Of `model`, or with None of the teachers themselves. Every rank calls it, and gets all rows."""
    world, has_teacher = run.world, run.teachers.exist and why_no_kl(run) is None
    # One document at a time, since the aligned loss gives only a batch's sum.
    sampler = DistributedBatchSampler(1, world.rank, world.size)
    batches: Iterable[list[Document]] = sampler.all_microbatches(PackedDataset(corpus, None, shuffle=False))
    batches, found = with_teacher_outputs(run, batches) if has_teacher else batches, []
    with model.evaluating() if model else nullcontext():
        for documents in progress("Scoring", iterable=batches, leave=False, delay=2):
            world.watchdog.progress("scoring")
            batch = Batch.of(documents, world.device)
            segments = (
                run.teachers.segments(batch, run.mode) if has_teacher else as_segments(None, batch.targets)
            )
            output = forward(model, batch, run.mode) if model else None
            for segment in (each for each in segments if each.length):
                sums = _aligned_sums if has_teacher and is_aligned(run) else _sums
                found.append((documents[0].origin, sums(output, segment, batch.targets)))
    rows: RowSums = {}
    own = [(origin, {name: float(x) for name, x in sums.items()}) for origin, sums in found]
    for origin, totals in (each for of_rank in world.gather(own) for each in of_rank):
        rows[origin] = {name: rows.get(origin, {}).get(name, 0.0) + x for name, x in totals.items()}
    return rows


def totals_of(rows: RowSums) -> dict[str, float]:
    """Means over all supervised tokens."""
    totals = {name: math.fsum(row[name] for row in rows.values()) for name in next(iter(rows.values()))}
    tokens, loss = totals.pop("tokens"), totals.pop("loss")
    return {"perplexity": torch.tensor(loss / tokens, dtype=torch.float64).exp().item()} | {
        name: total / tokens for name, total in totals.items()
    }


def _aligned_sums(student: HiddenStates | None, segment: Segment, targets: Tensor) -> dict[str, Tensor | int]:
    """The forward KL as training computes it."""
    assert student is not None
    terms = FusedObjective(Divergence())(student, [segment], targets, LossWeights(0.0, 0.0)).terms
    return {"tokens": len(targets), "loss": terms["class_loss"], "kl": terms["kd_loss"]}


def _sums(student: HiddenStates | None, segment: Segment, targets: Tensor) -> dict[str, Tensor | int]:
    teacher, shared = segment.output, segment.shared_vocab_size
    assert isinstance(teacher, HiddenStates | None)
    sums: dict[str, Tensor | int] = {"tokens": len(targets)}
    for start in range(0, len(targets), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        of_teacher = None if teacher is None else teacher.logits(chunk).float()
        logits = of_teacher if student is None else student.logits(chunk).float()
        assert logits is not None
        by_token = {"loss": F.cross_entropy(logits, targets[chunk], reduction="none")}
        if of_teacher is not None:
            by_token["kl"] = divergence_by_token(logits, of_teacher, Divergence(shared_vocab_size=shared))
            by_token["agreement"] = logits[:, :shared].argmax(-1) == of_teacher[:, :shared].argmax(-1)
        sums |= {name: sums.get(name, 0) + x.sum(dtype=torch.float64) for name, x in by_token.items()}
    return sums

"""From the `loss` and `kd_loss` components to an objective: fused where an equal fused form exists, else on logits."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchtune.modules import loss as stock

from tt_ext.losses import reference
from tt_ext.losses.aligned import ChunkLoss
from tt_ext.losses.distill_loss import DistillLoss
from tt_ext.losses.fused import FusedObjective
from tt_ext.losses.objective import (
    AlignedStates,
    HiddenStates,
    LossOutput,
    LossWeights,
    Objective,
    TeacherOutput,
    teacher_logits,
)
from tt_ext.losses.reference import Divergence
from tt_ext.runtime.logging import logger

Loss = Callable[..., Tensor]

# Exact types: a subclass may compute anything.
_STOCK_FORWARD_KL = (stock.ForwardKLLoss, stock.ForwardKLWithChunkedOutputLoss)
_STOCK_REVERSE_KL = (stock.ReverseKLLoss, stock.ReverseKLWithChunkedOutputLoss)


class Objectives(NamedTuple):
    fast: Objective
    safe: Objective  # computes the same with plain autograd, for the guard's retry


def choose_objectives(
    class_loss: Loss, kd_loss: Loss, shared_vocab_size: int | None, fastest: Callable[[Divergence], ChunkLoss]
) -> Objectives:
    """The divergence is taken over the first `shared_vocab_size` tokens, or all."""
    distill_loss = _as_distill_loss(kd_loss)
    if distill_loss is None or not _is_plain_cross_entropy(class_loss):
        _report_unfused(kd_loss if distill_loss is None else class_loss)
        on_logits = LogitsObjective(class_loss, distill_loss or kd_loss, shared_vocab_size)
        return Objectives(on_logits, on_logits)
    if distill_loss is not kd_loss or type(class_loss) is not nn.CrossEntropyLoss:
        logger.info(
            f"Loss: using the fused loss, which has the gradient of {_name(class_loss)} and {_name(kd_loss)}."
        )
    if type(kd_loss) in _STOCK_FORWARD_KL:
        logger.info("Loss: kd_loss is the true KL, so it is lower than torchtune's by the teacher's entropy.")
    divergence = dataclasses.replace(distill_loss.divergence, shared_vocab_size=shared_vocab_size)
    fused = FusedObjective(divergence, distill_loss.chunk_size, fastest(divergence))
    # Autograd holds several times as many copies of the logits, so the safe objective takes smaller chunks.
    safe = dataclasses.replace(
        fused,
        chunk_loss=reference.loss_and_gradient,
        cross_entropy=reference.cross_entropy_and_gradient,
        chunk_divisor=4,
    )
    return Objectives(fused, safe)


def fine_tuning_objectives(class_loss: Loss, chunk_size: int | None) -> Objectives:
    """For a run with no teacher."""
    if not _is_plain_cross_entropy(class_loss):
        _report_unfused(class_loss)
        on_logits = LogitsObjective(class_loss, None, None)
        return Objectives(on_logits, on_logits)
    fused = FusedObjective(Divergence(), DistillLoss(chunk_size=chunk_size).chunk_size)
    safe = dataclasses.replace(fused, cross_entropy=reference.cross_entropy_and_gradient, chunk_divisor=4)
    return Objectives(fused, safe)


def _report_unfused(loss: Loss) -> None:
    logger.info(f"Loss: {_name(loss)} has no fused form, so it gets the full logits, which take more memory.")


@dataclass(frozen=True)
class LogitsObjective:
    """Calls the components as torchtune does, on the supervised tokens. Each returns a mean per token."""

    class_loss: Loss
    kd_loss: Loss | None  # None in a run with no teacher
    shared_vocab_size: int | None

    def __call__(
        self, student: HiddenStates, teacher: TeacherOutput, targets: Tensor, weights: LossWeights
    ) -> LossOutput:
        assert not isinstance(teacher, AlignedStates), "Preflight refuses these losses across tokenizers."
        logits = student.logits().float()
        if len(targets) == 0:
            # Many losses give NaN for no tokens. This zero still reaches every trained weight.
            return LossOutput(
                logits.sum(), dict.fromkeys(LossWeights._fields, logits.new_zeros((), dtype=torch.float64))
            )
        means = [_call(self.class_loss, [logits], targets), logits.new_zeros(())]
        if teacher is not None and self.kd_loss is not None:
            with torch.no_grad():
                of_teacher = teacher_logits(teacher, logits).float()
            means[1] = _call(
                self.kd_loss, [x[:, : self.shared_vocab_size] for x in (logits, of_teacher)], targets
            )
        sums = torch.stack([mean.double() for mean in means]) * len(targets)
        terms = {"class_loss": sums[0], "kd_loss": sums[1]}
        return LossOutput(weights.total(terms), {name: term.detach() for name, term in terms.items()})


def _call(loss: Loss, logits: list[Tensor], targets: Tensor) -> Tensor:
    chunks = getattr(loss, "num_output_chunks", 0)
    if not chunks:
        return loss(*logits, targets)
    return loss(*(list(x[None].chunk(chunks, dim=1)) for x in logits), targets[None])


def _as_distill_loss(kd_loss: Loss) -> DistillLoss | None:
    if type(kd_loss) is DistillLoss:
        return kd_loss
    if type(kd_loss) in _STOCK_FORWARD_KL:
        return DistillLoss("forward_kl")
    return DistillLoss("reverse_kl") if type(kd_loss) in _STOCK_REVERSE_KL else None


def _is_plain_cross_entropy(loss: Loss) -> bool:
    if getattr(loss, "ignore_index", -1) >= 0:
        return False  # It ignores a real token id, which the fused loss would not.
    if type(loss) is nn.CrossEntropyLoss:
        return loss.weight is None and loss.label_smoothing == 0 and loss.reduction == "mean"
    # Read from the class itself, since a subclass inherits the attribute but may compute anything.
    return type(loss) is stock.CEWithChunkedOutputLoss or vars(type(loss)).get(
        "is_plain_cross_entropy", False
    )


def _name(loss: Loss) -> str:
    return getattr(loss, "__name__", type(loss).__name__)

"""The distillation objective."""

from tt_ext.losses.cross_entropy import CEWithChunkedOutputLoss
from tt_ext.losses.distill_loss import DistillLoss

__all__ = ["CEWithChunkedOutputLoss", "DistillLoss"]

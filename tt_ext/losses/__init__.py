"""The distillation objective."""

from tt_ext.losses.components import DistillLoss
from tt_ext.runtime.lazy_exports import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__, CEWithChunkedOutputLoss="tt_ext.stock.cross_entropy")
__all__ = ["CEWithChunkedOutputLoss", "DistillLoss"]

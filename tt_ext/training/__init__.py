"""The recipe (distill.py), its set-up (setup.py), the loop (trainer.py) and one step (step.py)."""

from tt_ext.runtime.lazy_exports import lazy_exports
from tt_ext.training.distill import DistillResult
from tt_ext.training.optimizer import cosine_with_warmup

# The public name `tt_ext.training.distill` is the function, and the import above has bound it to the module.
del globals()["distill"]
__getattr__, __dir__ = lazy_exports(__name__, distill="tt_ext.api")

__all__ = ["DistillResult", "cosine_with_warmup", "distill"]

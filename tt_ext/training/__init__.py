"""The recipe (distill.py), its set-up (setup.py), the loop (trainer.py) and one step (step.py)."""

from tt_ext.training.distill import DistillResult, distill

__all__ = ["DistillResult", "distill"]

"""A run: its parts assembled from a config, one step, and the loop."""

from tt_ext.training.distill import distill

__all__ = ["distill"]

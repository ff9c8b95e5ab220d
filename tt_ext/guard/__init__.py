"""Keeps a bad step out of the weights, and finds out what caused it."""

from tt_ext.guard.optimizers import AdamW, guarded

__all__ = ["AdamW", "guarded"]

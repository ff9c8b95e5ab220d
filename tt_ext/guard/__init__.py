"""Keeps a bad step out of the weights, and finds out what caused it."""

from tt_ext.utils.exports import lazy_exports

__getattr__, __dir__ = lazy_exports(
    __name__, AdamW="tt_ext.swaps.optimizers", guarded="tt_ext.swaps.optimizers"
)
__all__ = ["AdamW", "guarded"]

"""Keeps a bad step out of the weights, and finds out what caused it."""

from tt_ext.runtime.lazy_exports import lazy_exports

__getattr__, __dir__ = lazy_exports(
    __name__, AdamW="tt_ext.stock.optimizers", guarded="tt_ext.stock.optimizers"
)
__all__ = ["AdamW", "guarded"]

"""Attention over packed sequences, in which each document attends only to itself."""

from tt_ext.attention.tiles import kernel_options
from tt_ext.runtime.lazy_exports import lazy_exports

__getattr__, __dir__ = lazy_exports(__name__, device_aware="tt_ext.stock.attention")
__all__ = ["device_aware", "kernel_options"]

"""Attention over a row of concatenated documents."""

from tt_ext.attention.swap import device_aware
from tt_ext.attention.tiles import kernel_options

__all__ = ["device_aware", "kernel_options"]

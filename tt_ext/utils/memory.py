"""`tensor_peak` is in device.py. This module goes when nothing imports it."""

from tt_ext.utils.device import tensor_peak as tensor_peak

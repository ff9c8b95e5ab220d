"""Ranks, signals, devices, files and logging, and the only code that touches private names of torch or torchtune."""

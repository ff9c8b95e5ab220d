"""Ours beside its peers, on whatever device is present. docs/benchmarks.md has the method."""

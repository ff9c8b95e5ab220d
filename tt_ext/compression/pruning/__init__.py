"""Cuts a smaller model out of a larger one: `search.py` drives it, and docs/pruning.md has the method."""

"""Pruning, beside its peers and beside the other ways to a small model."""

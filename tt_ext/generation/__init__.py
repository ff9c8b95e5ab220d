"""Sampling from a model, for on-policy steps and evaluation."""

"""Generating, scoring and evaluating answers: `tune run tt_ext/generate` and `tt_ext/evaluate`."""

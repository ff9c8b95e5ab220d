"""The checks that run before any weight loads, and `tt-ext check`, which runs them alone."""

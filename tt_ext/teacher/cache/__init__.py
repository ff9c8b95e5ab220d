"""A teacher's outputs, computed once and stored."""

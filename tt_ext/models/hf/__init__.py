"""The backbone on transformers' own modules."""

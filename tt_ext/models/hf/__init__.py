"""`CausalLM` on transformers' own modules."""

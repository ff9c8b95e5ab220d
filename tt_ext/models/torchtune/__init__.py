"""`CausalLM` on torchtune's modules."""

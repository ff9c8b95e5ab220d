"""The student samples in vLLM. Start at generator.py. Nothing here imports vLLM: it is always a server."""

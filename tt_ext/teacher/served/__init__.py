"""A teacher that runs behind a llama.cpp, vLLM or SGLang server."""

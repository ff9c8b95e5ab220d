"""GGUF files for llama.cpp and Ollama, which hold the trained codes and scales as they are."""

"""A CUDA device that accepts every kernel and computes nothing. docs/null_gpu.md says what it can show."""

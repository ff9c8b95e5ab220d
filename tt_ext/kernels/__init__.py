"""Triton kernels. Import them only where they are about to run: Triton may be absent."""

"""SmolLM2-135M-Instruct in 4 bits: quantization-aware distillation against its peers."""

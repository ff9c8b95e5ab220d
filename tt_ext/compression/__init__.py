"""Making a model smaller: quantization schemes, training through them, and their files."""

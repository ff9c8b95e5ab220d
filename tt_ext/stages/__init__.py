"""`tune run tt_ext/compress`: pruning, distillation and quantization as the stages of one run."""

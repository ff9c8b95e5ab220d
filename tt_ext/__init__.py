"""Knowledge distillation for torchtune. docs/api.md lists the public names."""

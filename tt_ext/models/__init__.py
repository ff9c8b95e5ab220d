"""Hugging Face checkpoints as students and teachers: built, sharded, loaded, run and exported."""

from tt_ext.models.build import from_pretrained

__all__ = ["from_pretrained"]

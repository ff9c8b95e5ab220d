"""Hugging Face checkpoints as torchtune modules: built, sharded, loaded and run."""

from tt_ext.models.torchtune.pretrained import from_pretrained

__all__ = ["from_pretrained"]

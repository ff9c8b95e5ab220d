"""From the user's files to batches of tokens."""

from tt_ext.data.dataset import auto_dataset
from tt_ext.data.tokenizer import hf_tokenizer

__all__ = ["auto_dataset", "hf_tokenizer"]

"""From the user's files to batches of tokens."""

from tt_ext.data.chat.tokenizer import hf_tokenizer
from tt_ext.data.dataset import auto_dataset

__all__ = ["auto_dataset", "hf_tokenizer"]

"""A teacher that reads its own rendering of each answer: with a prompt of its own, or another tokenizer."""

"""From a row to messages, and through the chat template to tokens and labels."""

"""The only code that touches private names of torchtune or torch."""

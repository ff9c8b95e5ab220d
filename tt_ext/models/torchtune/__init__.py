"""The backbone on torchtune's modules."""

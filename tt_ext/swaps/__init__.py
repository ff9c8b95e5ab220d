"""Components that serve only torchtune's own recipes. docs/swaps.md shows how to use them."""

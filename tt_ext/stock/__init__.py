"""All that serves only torchtune's own recipes: components to swap in (docs/swaps.md), and patches."""

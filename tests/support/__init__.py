"""What the tests share: runs, processes, and oracles that use none of our arithmetic."""

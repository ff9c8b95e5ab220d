"""`tt-ext plan`: estimates a run's memory by simulating one step."""

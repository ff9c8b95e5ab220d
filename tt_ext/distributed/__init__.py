"""The ranks of a job: their collectives, sharded tensors, signals and hangs."""

"""`tt-ext replay`: an incident, run again in one process with one thing changed at a time."""

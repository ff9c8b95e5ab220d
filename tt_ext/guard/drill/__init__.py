"""`tt-ext drill`: injects each kind of fault into a short run, and checks the guard's response."""

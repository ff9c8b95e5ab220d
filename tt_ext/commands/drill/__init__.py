"""`tt-ext drill`: injects each kind of fault into a short run, and checks what the guard makes of it."""

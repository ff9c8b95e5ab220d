"""`tt-ext patch`: our fixes as commits in a torchtune checkout. No line of torchtune is kept here."""

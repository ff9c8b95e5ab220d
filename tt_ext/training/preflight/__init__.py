"""All that can be checked before any weight loads."""

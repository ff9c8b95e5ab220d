"""Turns a config name and its overrides into a validated `Config`."""

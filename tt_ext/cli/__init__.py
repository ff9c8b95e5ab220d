"""The `tt-ext` command."""

from tt_ext.cli.arguments import main

__all__ = ["main"]

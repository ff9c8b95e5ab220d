"""Gives `tt-ext drill` the recipe to put through it."""

from pathlib import Path

from tt_ext.api import distill
from tt_ext.guard import drill as scenarios
from tt_ext.runtime.exits import plain_errors


def drill(
    config: str | None, overrides: list[str], ranks: int, output_dir: Path | None, as_rank: bool
) -> None:
    if as_rank and config and output_dir:
        with plain_errors():
            scenarios.play_all(distill, output_dir, config, overrides)
    else:
        scenarios.drill(distill, config, overrides, ranks, output_dir)

"""The command line that `tune run` passes to each of our recipes."""

import argparse
from typing import NoReturn

from tt_ext.utils.console import printable


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It quotes the arguments, which may hold terminal escapes.


def parse_recipe_arguments(name: str, description: str | None) -> tuple[str, list[str]]:
    """The config's name, and the `key=value` overrides."""
    parser = ArgumentParser(prog=f"tune run tt_ext/{name}", description=description)
    parser.add_argument("--config", required=True, help="a YAML file, or a name from `tt-ext ls`")
    arguments, overrides = parser.parse_known_args()
    return arguments.config, overrides

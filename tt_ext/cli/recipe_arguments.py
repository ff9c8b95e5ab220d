"""The command line that `tune run` passes to each of our recipes."""

import argparse
from typing import NoReturn

from tt_ext.runtime.console import printable

_OVERRIDES = """\
overrides:
  key=value        sets a key, such as student=DIR_OR_HUB_ID, teacher=DIR_OR_HUB_ID, data=FILE or optimizer.lr=1e-4
  ~key             removes one

docs/config.md lists every key. `tt-ext check` takes the same arguments, and checks them before any weight loads.
"""


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It quotes the arguments, which may hold terminal escapes.


def parse_recipe_arguments(name: str, description: str | None) -> tuple[str, list[str]]:
    """The config's name, and the `key=value` overrides."""
    parser = ArgumentParser(
        prog=f"tune run tt_ext/{name}",
        usage=f"tune run [--nproc_per_node N] tt_ext/{name} --config NAME [key=value ...]",
        description=description,
        epilog=_OVERRIDES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--config", required=True, help="a YAML file, or a name from `tt-ext ls` or `tune ls`"
    )
    arguments, overrides = parser.parse_known_args()
    return arguments.config, overrides

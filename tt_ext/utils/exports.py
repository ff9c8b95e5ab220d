"""Public names whose code lives in tt_ext.swaps."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, **paths: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` for a package. The swaps import these packages, so they must load late."""

    def get(name: str) -> Any:
        if name not in paths:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return pkgutil.resolve_name(f"{paths[name]}:{name}")

    return get, lambda: [*vars(sys.modules[package]), *paths]

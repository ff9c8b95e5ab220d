"""Lazy re-exports, for public names whose code is in a higher layer, such as tt_ext.stock."""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def lazy_exports(package: str, **paths: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. An eager import would be circular: that code imports the package."""

    def get(name: str) -> Any:
        if name not in paths:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        return pkgutil.resolve_name(f"{paths[name]}:{name}")

    return get, lambda: [*vars(sys.modules[package]), *paths]

"""Python imports this at the start of each process on the null GPU, ranks included.

It applies the patches of tools/null_gpu/patches.py as their modules are imported, so other processes pay nothing.
"""

import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from tools.null_gpu.patches import PATCHES


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        PATCHES[module.__name__](module)


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _PatchingFinder())

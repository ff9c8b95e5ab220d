"""Checks the installed libraries' versions without importing them, since the import is what may fail."""

import functools
import shlex
from importlib import metadata

from packaging.requirements import Requirement


@functools.cache  # Each lookup parses the package's metadata, which is slow.
def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def version_problems() -> list[str]:
    """One message for each library that is missing, or outside the bounds in tt_ext's metadata."""
    declared = metadata.requires("tt_ext") if installed_version("tt_ext") else None
    problems = []
    for requirement in map(Requirement, declared or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        found = installed_version(requirement.name)
        if applies and (found is None or not requirement.specifier.contains(found, prereleases=True)):
            wanted = shlex.quote(f"{requirement.name}{requirement.specifier}")
            problems.append(f"{requirement.name} is {found or 'missing'}: run `pip install {wanted}`.")
    return problems

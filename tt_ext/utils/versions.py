"""Are the installed libraries ones that work together? It imports none of them, since that is what may fail."""

import shlex
from importlib import metadata

from packaging.requirements import Requirement


def installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def version_problems() -> list[str]:
    """Against the bounds in tt_ext's own metadata."""
    declared = metadata.requires("tt_ext") if installed_version("tt_ext") else None
    problems = []
    for requirement in map(Requirement, declared or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        found = installed_version(requirement.name)
        if applies and (found is None or not requirement.specifier.contains(found, prereleases=True)):
            wanted = shlex.quote(f"{requirement.name}{requirement.specifier}")
            problems.append(f"{requirement.name} is {found or 'missing'}: run `pip install {wanted}`.")
    return problems

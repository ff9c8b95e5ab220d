import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def test_the_lowest_versions_that_are_tested_are_the_declared_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {found.name: found.specifier for found in map(Requirement, project["dependencies"])}
    lines = (ROOT / "tests/lowest-versions.txt").read_text().splitlines()
    pins = dict(line.removesuffix(".*").split("==") for line in lines if "==" in line)
    bounds = {name: next(x.version for x in declared[name] if x.operator == ">=") for name in pins}
    assert {name: Version(x) for name, x in pins.items()} == {name: Version(x) for name, x in bounds.items()}
    assert {"torch", "transformers", "omegaconf"} <= pins.keys()

"""`make test-fast` touches every package."""

import ast

import pytest
from support.processes import REPOSITORY

PACKAGES = sorted(file.parent.name for file in REPOSITORY.glob("tt_ext/*/__init__.py"))


def has_fast_test(file):
    """It reads the source, since a run of a few files collects no others."""

    def is_left_out(nodes):
        return any(f"mark.{name}" in ast.unparse(node) for node in nodes for name in ("slow", "soak", "gpu"))

    body = ast.parse(file.read_text(encoding="utf-8")).body
    tests = [node for node in body if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")]
    file_marks = [
        node for node in body if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "pytestmark"
    ]
    return any(not is_left_out([*file_marks, *test.decorator_list]) for test in tests)


@pytest.mark.parametrize("package", PACKAGES)
def test_each_package_has_a_fast_test(package):
    files = REPOSITORY.glob(f"tests/{package}/**/test_*.py")
    assert any(map(has_fast_test, files)), f"tests/{package}/ needs a test that is not marked slow or soak."


@pytest.mark.parametrize(
    ("before", "is_fast"),
    [("", True), ("@pytest.mark.slow", False), ("pytestmark = [pytest.mark.soak]", False)],
)
def test_a_marker_counts_on_a_test_and_on_its_file(tmp_path, before, is_fast):
    (tmp_path / "test_it.py").write_text(f"{before}\ndef test_it(): pass")
    assert has_fast_test(tmp_path / "test_it.py") == is_fast

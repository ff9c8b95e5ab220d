"""`tt-ext patch` on a copy of the installed torchtune. test_faults.py shows the same tests failing before."""

import shutil
import subprocess
import sys

import pytest
from support.processes import execute
from support.stock import RECIPES

from tt_ext.errors import UserError
from tt_ext.stock.patch.fixes import FIXES, patch


def git(checkout, *arguments):
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True)


@pytest.fixture
def checkout(tmp_path):
    for name in ("torchtune", "recipes"):
        shutil.copytree(RECIPES.parent / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    git(tmp_path, "init", "--quiet")
    for key, value in {
        "user.name": "Test",
        "user.email": "test@example.com",
        "commit.gpgsign": "false",
    }.items():
        git(tmp_path, "config", key, value)
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "--quiet", "-m", "As installed")
    return tmp_path


@pytest.mark.slow
def test_each_fix_is_one_commit_and_its_tests_pass(checkout, capsys):
    patch(checkout)
    subjects = git(checkout, "log", "--reverse", "--format=%s").splitlines()[1:]
    assert subjects == [fix.message.splitlines()[0] for fix in FIXES.values()]
    assert len(git(checkout, "format-patch", "-5", "-o", "patches").splitlines()) == 5
    assert "8 passed" in execute(
        [sys.executable, "-m", "pytest", "-q", "tests"], cwd=checkout, PYTHONPATH=checkout
    )
    patch(checkout)
    assert capsys.readouterr().out.count("it has this fix already") == 5


@pytest.mark.parametrize("name", FIXES)
def test_each_applies_alone(checkout, name):
    patch(checkout, [name])
    changed = git(checkout, "show", "--name-only", "--format=").split()
    assert FIXES[name].test in changed
    for file in changed:
        compile((checkout / file).read_text(), file, "exec")


def test_work_that_is_not_committed_is_left_alone(checkout):
    (checkout / "torchtune/__init__.py").write_text("mine")
    with pytest.raises(UserError, match="not committed"):
        patch(checkout)

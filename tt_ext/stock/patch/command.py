"""Applies the fixes, one commit each."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

from tt_ext.errors import UserError, suggest
from tt_ext.runtime.logging import logger
from tt_ext.stock.patch.fixes import FIXES, NEW_FILES, DoesNotApply, Fix


def patch(checkout: Path, only: Sequence[str] | None = None) -> None:
    for name in only or ():
        if name not in FIXES:
            raise UserError(f"There is no fix '{name}'. {suggest(name, FIXES)}")
    if not ((checkout / "torchtune").is_dir() and (checkout / ".git").exists()):
        raise UserError(f"{checkout} is not the root of a git checkout of torchtune. Clone one, and name it.")
    if _git(checkout, "status", "--porcelain", "--untracked-files=no"):
        raise UserError(f"{checkout} has changes that are not committed. Commit or stash them first.")
    _git(checkout, "var", "GIT_AUTHOR_IDENT")  # Fails before any edit if git does not know who commits.
    for name in only or FIXES:
        try:
            _commit(checkout, FIXES[name])
            logger.info(f"{name}: committed")
        except DoesNotApply as reason:
            logger.info(f"{name}: left out, since {reason}")


def _commit(checkout: Path, fix: Fix) -> None:
    if (checkout / fix.test).exists():
        raise DoesNotApply("it has this fix already")
    texts = {source.name: source.text for source in fix.edit(checkout)}
    texts |= {
        name: (NEW_FILES / Path(name).name).read_text(encoding="utf-8") for name in (fix.test, *fix.helpers)
    }
    for name, text in texts.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text, encoding="utf-8")
    _git(checkout, "add", "--", *texts)
    _git(checkout, "commit", "--quiet", "--message", fix.message)


def _git(checkout: Path, *arguments: str) -> str:
    try:
        result = subprocess.run(["git", "-C", str(checkout), *arguments], capture_output=True, text=True)
    except FileNotFoundError as error:
        raise UserError("git is not installed. Install it first.") from error
    if result.returncode:
        raise UserError(
            f"`git {arguments[0]}` failed in {checkout}:\n{(result.stderr or result.stdout).strip()}"
        )
    return result.stdout

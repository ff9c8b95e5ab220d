"""The commands that only print, copy or make one call: `tt-ext ls`, `cp`, `export` and `report`."""

import shutil
from pathlib import Path

from tt_ext.config.shipped import find_config, shipped_configs
from tt_ext.errors import UserError
from tt_ext.report import compression
from tt_ext.report.page import write_report
from tt_ext.runtime.logging import logger


def list_configs() -> None:
    configs = shipped_configs()
    width = max(map(len, configs))
    for name, path in configs.items():
        summary = path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
        print(f"{name:{width}}  {summary}")


def copy_config(name: str, file: Path) -> None:
    source = find_config(name)
    target = file / source.name if file.is_dir() else file
    if target.exists():
        raise UserError(f"{target} exists. Choose another name, or delete it first.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror}. Choose another place.") from error
    print(f"Copied {name} to {target}")


def export(folder: Path, step: str | None, target: Path, overrides: list[str]) -> None:
    from tt_ext.training import export  # It imports the whole trainer.

    export.export(compression.last_stage(folder), step, target, overrides)


def report(folders: list[Path], output: Path | None) -> None:
    runs = list(map(compression.last_stage, folders))
    if len(folders) == 1 and runs != folders:
        logger.info(f"The report is in {compression.write_report(folders[0], output)}")
    else:
        logger.info(f"The report is in {write_report(runs, output)}")

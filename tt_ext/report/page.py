"""report.html: one or more runs on one page, with no script and nothing to fetch."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from tt_ext.report import evaluation, own_files
from tt_ext.report.run_folder import RunFolder
from tt_ext.runtime import files
from tt_ext.runtime.console import escape_controls


def write_report(folders: Sequence[Path], output: Path | None = None) -> Path:
    from tt_ext.report import charts  # matplotlib takes half a second, and only one rank draws.

    runs = [RunFolder.read(folder) for folder in folders]
    return write_page(
        "page.html.jinja",
        output or (folders[0] / "report.html" if len(folders) == 1 else Path("report.html")),
        runs=runs,
        charts=[(chart.title, svg) for chart in charts.charts_for(runs) if (svg := charts.draw(chart, runs))],
        colour_of=charts.colour_of,
        evaluation=evaluation,
        to_json=files.to_json,
    )


def write_page(template: str, target: Path, **values: Any) -> Path:
    page = _environment().get_template(template).render(**values)
    with files.writing(target, "Check the folder, and free some space."):
        own_files.check_may_replace(target, "report.html")
        files.write_text(target, escape_controls(page.replace("\r\n", "\n")))
    return target


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.ChainableUndefined,
        trim_blocks=True,
    )
    environment.filters["count"] = lambda value: f"{value:,}" if isinstance(value, int) else ""
    environment.filters["figure"] = lambda value: f"{value:.4f}" if isinstance(value, int | float) else "none"
    environment.filters["percent"] = "{:.1%}".format
    return environment

"""compress.json, and from it the table and the page of a run of stages."""

from pathlib import Path
from typing import Any

from tt_ext.errors import UserError
from tt_ext.report import page
from tt_ext.report.evaluation import short_count
from tt_ext.runtime import files
from tt_ext.runtime.console import size_in_words

RECORD_FILE = "compress.json"
FORMAT_VERSION = 1


def read(folder: Path) -> dict[str, Any]:
    return {"revisions": {}} | files.read_versioned(folder / RECORD_FILE, FORMAT_VERSION)


def last_stage(folder: Path) -> Path:
    """The folder of the run that wrote the final model. Any other `output_dir` is that itself."""
    if not (folder / RECORD_FILE).is_file():
        return folder
    if "final" not in (record := read(folder)):
        raise UserError(
            f"The stages in {folder} are not finished. Run `tune run tt_ext/compress` again, or name one stage's "
            f"folder, such as {folder / 'distill'}."
        )
    return folder / record["models"][record["final"]]["folder"]


def update(folder: Path, **entries: Any) -> dict[str, Any]:
    record = read(folder) if (folder / RECORD_FILE).exists() else {}
    return _write(folder, record | entries)


def clear(folder: Path) -> None:
    """Removes the results, and keeps the commits that the hub models are pinned to."""
    _write(folder, {"revisions": read(folder)["revisions"]})


def _write(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    record = record | {"format_version": FORMAT_VERSION}
    with files.writing(folder / RECORD_FILE, "Free some space, and run the same command again."):
        files.write_json(folder / RECORD_FILE, record)
    return record


def table_of(record: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """The columns and the rows. A column that is known for no model is left out."""
    models = record["models"].values()

    def column(key: str, shown: Any) -> list[str]:
        return ["-" if model.get(key) is None else shown(model[key]) for model in models]

    columns = {
        "model": list(record["models"]),
        "parameters": column("parameters", short_count),
        "files": column("bytes", size_in_words),
        "tokens a second": column("tokens_per_second", "{:,.0f}".format),
    }
    for key, measure in record["measures"].items():
        style = ".1%" if measure["is_rate"] else ".4g"
        means = (model.get("means", {}).get(key) for model in models)
        columns[measure["label"].removeprefix("the ")] = [
            "-" if x is None else format(x, style) for x in means
        ]
    columns["perplexity"] = column("perplexity", "{:,.2f}".format)
    known = {name: cells for name, cells in columns.items() if set(cells) != {"-"}}
    return list(known), [list(row) for row in zip(*known.values(), strict=True)]


def write_report(folder: Path, output: Path | None = None) -> Path:
    from tt_ext.report import charts  # matplotlib takes half a second, and only one rank draws.

    record = read(folder)
    plots = [
        (measure, svg)
        for key, measure in record["measures"].items()
        if (svg := charts.quality_against_size(record["models"], key, measure["is_rate"]))
    ]
    target = output or folder / "report.html"
    return page.write_page(
        "compression.html.jinja",
        target,
        folder=folder,
        record=record,
        table=table_of(record),
        plots=plots,
        has_links=target.parent.resolve() == folder.resolve(),
    )

"""The report's charts, as SVG. The only text of the user's in them is a model's name, which is one word."""

import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from tt_ext.report.run_folder import RunFolder

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_INCIDENT = "#d62728"
_MARKERS = {
    "teacher": ("s", "#000000"),
    "student": ("v", "#e69f00"),
    "pruned": ("v", "#e69f00"),
    "distilled": ("^", "#0072b2"),
    "rounded": ("o", "#009e73"),
    "quantized": ("o", "#009e73"),
}
_OTHER_MARKERS = (("D", "#cc79a7"), ("P", "#d55e00"), ("X", "#56b4e9"), ("p", "#777777"), ("*", "#7b3294"))
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
}


@dataclass(frozen=True)
class Chart:
    title: str
    field: str
    from_zero: bool = False
    is_fraction: bool = False


CHARTS = (
    Chart("Loss", "loss"),
    Chart("Class loss", "class_loss"),
    Chart("Distillation loss", "kd_loss"),
    Chart("Router loss", "router_loss"),
    Chart("Validation loss", "val_loss"),
    Chart("Gradient norm, with incidents in red", "grad_norm"),
    Chart("Learning rate", "lr", from_zero=True),
    Chart("Supervised tokens a second", "tokens_per_second", from_zero=True),
    Chart("TFLOP/s for each rank", "tflops", from_zero=True),
    Chart("Model FLOPs utilization (MFU)", "mfu", from_zero=True, is_fraction=True),
    Chart("Length of on-policy answers, in tokens", "completion_length", from_zero=True),
    Chart("On-policy answers that stop", "stop_rate", from_zero=True, is_fraction=True),
    Chart("Supervised tokens that align with the teacher", "aligned", from_zero=True, is_fraction=True),
    Chart("Peak memory, GiB", "peak_memory_gib", from_zero=True),
)


def colour_of(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def charts_for(runs: Sequence[RunFolder]) -> list[Chart]:
    """With one for each teacher that has a loss of its own, after that of all teachers."""
    found = {field for run in runs for line in (*run.steps, *run.validations) for field in line}
    names = sorted({field.partition("/")[2] for field in found if field.startswith("kd_loss/")})
    own = {"kd_loss": ("Distillation loss", "kd_loss"), "val_loss": ("Validation KD loss", "val_kd_loss")}
    charts = []
    for chart in CHARTS:
        title, field = own.get(chart.field, ("", ""))
        charts += [chart, *(Chart(f"{title}: {name}", f"{field}/{name}") for name in names if field)]
    return charts


def draw(chart: Chart, runs: Sequence[RunFolder]) -> str | None:
    """None if no run has that field."""
    series = [_points(run, chart.field) for run in runs]
    if not any(len(points) for points in series):
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4, 2.4))
        axes = figure.add_axes((0.16, 0.18, 0.81, 0.75))
        for number, points in enumerate(series):
            axes.plot(
                *points.T,
                color=colour_of(number),
                linewidth=1.2,
                marker="o" if len(points) < 16 else "",
                ms=3,
            )
        if chart.field == "grad_norm":
            if (values := np.concatenate(series)[:, 1]).max() > 30 * values.min() > 0:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter(LogFormatter())
            for step in {line["step"] for run in runs for line in run.steps if "incident" in line}:
                axes.axvline(
                    step, color=_INCIDENT, linewidth=1, linestyle="--", gid=f"incident-mark-{int(step)}"
                )
        if chart.from_zero:
            axes.set_ylim(0, 1.1 * np.concatenate(series)[:, 1].max() or 1)
        if chart.is_fraction:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return _svg(figure)


def quality_against_size(models: Mapping[str, Mapping[str, Any]], measure: str, is_rate: bool) -> str | None:
    """`models` are those of compress.json. A line joins the stages. None if no model has both figures."""
    points = {
        name: (model["bytes"], model["means"][measure])
        for name, model in models.items()
        if model["bytes"] and model["means"].get(measure) is not None
    }
    if not points:
        return None
    largest = max(size for size, _ in points.values())
    unit, scale = ("GB", 1e9) if largest >= 1e9 else ("MB", 1e6)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.6, 3.2), layout="constrained")
        axes, others = figure.add_subplot(), itertools.cycle(_OTHER_MARKERS)
        path = [point for name, point in points.items() if models[name]["kind"] == "stage"]
        path = [points["teacher"], *path] if "teacher" in points and "student" not in points else path
        axes.plot([x / scale for x, _ in path], [y for _, y in path], color="#bbbbbb", linewidth=1)
        handles = []
        for name, (size, mean) in points.items():
            marker, colour = _MARKERS.get(name) or next(others)
            face = "white" if models[name]["kind"] in ("baseline", "other") else colour
            axes.errorbar(
                size / scale,
                mean,
                models[name]["errors"].get(measure),
                color=colour,
                linewidth=0.8,
                alpha=0.5,
            )
            handles += axes.plot(
                size / scale, mean, marker, color=colour, mfc=face, ms=7, gid=f"{measure}-{name}"
            )
        axes.set_xlim(0, 1.08 * largest / scale)
        axes.set_xlabel(f"size of the files, {unit}")
        if is_rate:
            axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))
        figure.legend(handles, [name[:24] for name in points], loc="outside right upper", frameon=False)
        return _svg(figure)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _points(run: RunFolder, field: str) -> np.ndarray:
    lines = run.validations if field.startswith("val_") else run.steps
    if "loss" in field:
        # A skipped step's loss would set the scale, and an on-policy step has no class loss.
        lines = [
            x for x in lines if not x.get("skipped") and not (field == "class_loss" and x.get("on_policy"))
        ]
    return np.array([(x["step"], x[field]) for x in lines if x.get(field) is not None], dtype=float).reshape(
        -1, 2
    )

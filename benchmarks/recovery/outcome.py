"""The stored scores, and the tables and the plot that are made of them."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import read_lines
from benchmarks.recovery.intervals import paired_interval
from benchmarks.recovery.plan import METHODS, Choices
from tt_ext.runtime.console import table

_LABELS = {"loss": "perplexity", "exact": "exact match", "longer": "on longer problems"}
_COLOURS = dict(zip(METHODS, ("#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#0072b2"), strict=True))


def read_results(file):
    """By name. Later lines add to earlier ones."""
    results = {}
    for line in read_lines(file) if file.exists() else ():
        results.setdefault(line.pop("name"), {}).update(line)
    return results


def _figure(metric, scores):
    return math.exp(np.mean(scores)) if metric == "loss" else 100 * float(np.mean(scores))


def _text(metric, scores):
    return f"{_figure(metric, scores):.1f}" + ("" if metric == "loss" else "%")


@dataclass(frozen=True)
class Outcome:
    """Of one task."""

    task: str
    metric: str  # which decides
    results: dict
    choices: Choices
    seeds: int

    def comparison(self):
        metrics, rows = list(self.results["teacher"]["report"]), []
        for label, runs in [("the damaged model", [self.results["student"]]), *self._runs_by_label()]:
            rows.append(self._row(label, runs, metrics))
        rows.append(self._row("the teacher", [self.results["teacher"]], metrics))
        return table(("", "seconds", "updates", *map(_LABELS.get, metrics), "by seed"), rows)

    def differences(self):
        """Ours minus the best peer at full time."""
        teacher, rows = self.results["teacher"]["report"], []
        for trial in self.choices.compared:
            label = f"{METHODS[trial.method]}, in {'equal' if trial.share == 1 else 'half the'} time"
            ours, cells = self._scores(trial), []
            peer = self._scores(self.choices.at_full_time[self.choices.peer], len(ours[self.metric]))
            for metric in teacher:
                interval = paired_interval(ours[metric], peer[metric])
                if metric == "loss":
                    cells.append("{:+.1%} ({:+.1%} to {:+.1%})".format(*map(math.expm1, interval)))
                else:
                    cells.append("{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * x for x in interval)))
            ours_mean, peers_mean, teachers_mean = (np.mean(x[self.metric]) for x in (ours, peer, teacher))
            gap = teachers_mean - peers_mean
            rows.append((label, *cells, f"{(ours_mean - peers_mean) / gap:.0%}" if gap else ""))
        return table(
            (
                f"against {METHODS[self.choices.peer]}",
                *map(_LABELS.get, teacher),
                "of its gap closed",
            ),
            rows,
        )

    def sweep(self, trials):
        """A row for each setting, with its score at each rate."""
        by_setting = {}
        for trial in trials:
            setting = " ".join(
                x for x in trial.name.split()[1:] if not x.startswith(("lr=", "share=", "min_updates="))
            )
            score = _text(self.metric, self.results[trial.name]["select"][self.metric])
            by_setting.setdefault((METHODS[trial.method], f"`{setting}`"), []).append(
                f"{trial.lr:g}: {score}"
            )
        rows = [(*key, "; ".join(scores)) for key, scores in by_setting.items()]
        return table((self.task, "setting", f"rate: {_LABELS[self.metric]}"), rows)

    def draw(self, axes):
        start, teacher = (self._figure([self.results[name]]) for name in ("student", "teacher"))
        for method in self.choices.at_half_time:
            points = [self._runs(trial) for trial in self._trials(method)]
            seconds = [0, *(np.mean([run["seconds"] for run in runs]) for runs in points)]
            label, colour = METHODS[method].replace("`", ""), _COLOURS[method]
            axes.plot(seconds, [start, *map(self._figure, points)], "o-", color=colour, label=label)
            for run in (run for runs in points if len(runs) > 1 for run in runs):
                axes.plot(run["seconds"], self._figure([run]), "_", color=colour, markersize=12)
        title = f"{self.task.capitalize()}: the teacher has {teacher:.1f}"
        axes.set(
            title=title,
            xlabel="CPU seconds, on a square-root scale",
            ylabel=_LABELS[self.metric] + ", %" * (self.metric != "loss"),
        )
        # On a linear scale, the slowest trainer would push all others into a corner.
        axes.set_xlim(left=0)
        axes.set_xscale("function", functions=(lambda x: np.sqrt(np.abs(x)), np.square))
        half_time = self._runs(self.choices.at_half_time[self.choices.peer])[0]["seconds"]
        axes.set_xticks([round(half_time) * times for times in (0, 0.25, 1, 2, 4, 8)])
        axes.spines[["top", "right"]].set_visible(False)

    def _trials(self, method):
        return [x[method] for x in (self.choices.at_half_time, self.choices.at_full_time) if method in x]

    def _runs_by_label(self):
        return [
            (METHODS[x], self._runs(trial)) for x in self.choices.at_half_time for trial in self._trials(x)
        ]

    def _runs(self, trial):
        """One for each seed that has been scored on the report split."""
        runs = (self.results.get(trial.but(seed=seed).name, {}) for seed in range(self.seeds))
        return [run for run in runs if "report" in run]

    def _scores(self, trial, seeds=None):
        runs = self._runs(trial)[:seeds]
        return {metric: [run["report"][metric] for run in runs] for metric in runs[0]["report"]}

    def _figure(self, runs):
        return _figure(self.metric, [run["report"][self.metric] for run in runs])

    def _row(self, label, runs, metrics):
        costs = [
            f"{np.mean([run[key] for run in runs]):.0f}" if key in runs[0] else ""
            for key in ("seconds", "updates")
        ]
        scores = [_text(metric, [run["report"][metric] for run in runs]) for metric in metrics]
        by_seed = ", ".join(f"{self._figure([run]):.1f}" for run in runs) if len(runs) > 1 else ""
        return (label, *costs, *scores, by_seed)


def plot(outcomes, file):
    figure = Figure(figsize=(5 * len(outcomes), 3.8), layout="constrained")
    for outcome, axes in zip(outcomes, figure.subplots(1, len(outcomes), squeeze=False)[0], strict=True):
        outcome.draw(axes)
    figure.axes[0].legend(*figure.axes[-1].get_legend_handles_labels(), frameon=False, fontsize=9)
    figure.savefig(file, dpi=100)

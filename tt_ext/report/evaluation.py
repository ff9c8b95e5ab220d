"""evaluation.json as tables and sentences, for the terminal and the report alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from tt_ext.runtime.console import size_in_words

SCORE_COLUMNS = ("model", "perplexity", "KL from the teacher", "top-1 agreement")
_CHANGE = "after against before (95% interval)"


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def tables(evaluation: dict[str, Any]) -> list[Table]:
    """Format version 1 has only the predictions, and version 2 also the answers' lengths and exact match."""
    found = [_measures(evaluation)] if evaluation.get("measures") else []
    if answers := evaluation.get("answers"):
        columns = ["model", "answers that stop", "mean length, in tokens"]
        rows = [[name, f"{row['stop_rate']:.1%}", f"{row['length']:,.1f}"] for name, row in answers.items()]
        for key, label in {"exact_match": "exact match", "teacher_match": "same as the teacher"}.items():
            if first := next((row[key] for row in answers.values() if key in row), None):
                columns.append(f"{label}, of {first['of']:,} (95% interval)")
                for cells, row in zip(rows, answers.values(), strict=True):
                    cells.append(_rate(row[key]) if key in row else "-")
        title = f"Greedy answers to {evaluation['prompts']:,} held-out prompts"
        found.append(Table(title, tuple(columns), [tuple(cells) for cells in rows]))
    if evaluation["scores"]:
        title = f"On {evaluation['documents']:,} held-out documents"
        found.append(Table(title, SCORE_COLUMNS, score_rows(evaluation["scores"])))
    further = {"judge": _judge, "tasks": _tasks, "models": _models}
    return found + [build(evaluation) for key, build in further.items() if evaluation.get(key)]


def _measures(evaluation: dict[str, Any]) -> Table:
    names, changes = list(evaluation["models"]), evaluation["comparisons"][0]["by_measure"]
    rows = []
    for key, measure in evaluation["measures"].items():
        style = ".1%" if measure["is_rate"] else ".4g"
        means = [format(measure["means"][name], style) if name in measure["means"] else "-" for name in names]
        rows.append((measure["label"], *means, _change(changes.get(key), 100 if measure["is_rate"] else 1)))
    title = f"Means over {evaluation['prompts']:,} held-out prompts"
    return Table(title, ("measure", *names, _CHANGE), rows)


def _change(comparison: dict[str, Any] | None, scale: float = 1) -> str:
    if not (comparison and comparison["interval"]):
        return "-"
    low, high = (scale * end for end in comparison["interval"])
    return f"{comparison['outcome']} ({low:+.3g} to {high:+.3g})"


def _judge(evaluation: dict[str, Any]) -> Table:
    keys = ("wins", "losses", "ties", "changed_with_the_order", "not_judged", "unreadable_replies")
    rows = [
        (pair["model"], pair["against"], *(f"{pair[key]:,}" for key in keys)) for pair in evaluation["judge"]
    ]
    columns = (
        "model",
        "against",
        "wins",
        "losses",
        "ties",
        "of those, by the order",
        "not judged",
        "unreadable replies",
    )
    return Table(f"Model-labelled by {evaluation['judge_model']}, in both orders", columns, rows)


def _tasks(evaluation: dict[str, Any]) -> Table:
    names = list(next(iter(evaluation["tasks"].values()))["values"])
    rows = [
        (
            task,
            found["metric"],
            *(_figure(found["values"][name], ".4g") for name in names),
            _change(found["change"]),
        )
        for task, found in evaluation["tasks"].items()
    ]
    return Table("Tasks of lm-evaluation-harness", ("task", "metric", *names, _CHANGE), rows)


def _models(evaluation: dict[str, Any]) -> Table:
    rows = [
        (
            name,
            short_count(model["parameters"]) if model["parameters"] else "-",
            size_in_words(model["bytes"]) if model["bytes"] else "-",
            _figure(model["tokens_per_second"], ",.0f"),
            model["source"],
        )
        for name, model in evaluation["models"].items()
    ]
    return Table(
        "The models", ("model", "parameters", "files", "tokens a second, for one answer", "source"), rows
    )


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def short_count(count: int) -> str:
    """Such as 135M or 8.03B."""
    return tqdm.format_sizeof(count).replace("G", "B")


def score_rows(scores: dict[str, dict[str, float | None]]) -> list[tuple[str, ...]]:
    styles = {"perplexity": ".3f", "kl": ".4f", "agreement": ".1%"}

    def cell(row: dict[str, float | None], key: str) -> str:
        if key not in row:  # Only the perplexity can be had without the teacher's logits.
            return "-"
        return "not finite" if row[key] is None else format(row[key], styles[key])

    return [(name, *(cell(row, key) for key in styles)) for name, row in scores.items()]


def _rate(match: dict[str, Any]) -> str:
    low, high = match["interval"]
    return f"{match['rate']:.1%} ({low:.1%} to {high:.1%})"


def verdict(evaluation: dict[str, Any]) -> list[str]:
    """Format version 2 stores no sentences, so there it says what training did to exact match."""
    if "verdict" in evaluation:
        return evaluation["verdict"]["sentences"] if evaluation["verdict"] else []
    answers = evaluation.get("answers", {})
    matches = {name: row["exact_match"] for name, row in answers.items() if "exact_match" in row}
    if not matches:
        return []
    before, after = matches["before"]["rate"], matches["after"]["rate"]
    sentence = f"Exact match went from {before:.1%} to {after:.1%}"
    if "teacher" in matches and (teacher := matches["teacher"]["rate"]) <= before:
        sentence += f". The teacher, at {teacher:.1%}, is no better than the student was"
    elif "teacher" in matches and after >= before:
        sentence += f", which closes {(after - before) / (teacher - before):.0%} of the gap to the teacher"
    lows, highs = zip(matches["before"]["interval"], matches["after"]["interval"], strict=True)
    if before != after and max(lows) <= min(highs):
        sentence += ". The student's two intervals overlap, so the change may be chance"
    return [f"{sentence}."]


def sample_texts(sample: dict[str, Any], measure: str | None = None) -> dict[str, str]:
    """One of `generations`, by label: the prompt, any reference, and each model's answer, with its score if any."""
    scores = {name: own[measure] for name, own in sample.get("scores", {}).items() if measure in own}
    marks = {name: f" ({score:.3g})" for name, score in scores.items()}
    marks |= {
        name: " (right)" if is_right else " (wrong)" for name, is_right in sample.get("correct", {}).items()
    }
    texts = {name: text for name, text in sample.items() if isinstance(text, str) and name != "origin"}
    return {name + marks.get(name, ""): text for name, text in texts.items()}

"""evaluation.json as tables and sentences, for the terminal and the report alike."""

from typing import Any, NamedTuple

SCORE_COLUMNS = ("model", "perplexity", "KL from the teacher", "top-1 agreement")


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def tables(evaluation: dict[str, Any]) -> list[Table]:
    """Format version 1 has only the first."""
    found = []
    if evaluation["scores"]:
        title = f"On {evaluation['documents']:,} held-out documents"
        found.append(Table(title, SCORE_COLUMNS, score_rows(evaluation["scores"])))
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
    return found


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


def verdict(evaluation: dict[str, Any]) -> str | None:
    """What training did to exact match. None if it was not scored."""
    answers = evaluation.get("answers", {})
    matches = {name: row["exact_match"] for name, row in answers.items() if "exact_match" in row}
    if not matches:
        return None
    before, after = matches["before"]["rate"], matches["after"]["rate"]
    sentence = f"Exact match went from {before:.1%} to {after:.1%}"
    if "teacher" in matches and (teacher := matches["teacher"]["rate"]) <= before:
        sentence += f". The teacher, at {teacher:.1%}, is no better than the student was"
    elif "teacher" in matches and after >= before:
        sentence += f", which closes {(after - before) / (teacher - before):.0%} of the gap to the teacher"
    lows, highs = zip(matches["before"]["interval"], matches["after"]["interval"], strict=True)
    if before != after and max(lows) <= min(highs):
        sentence += ". The student's two intervals overlap, so the change may be chance"
    return f"{sentence}."


def sample_texts(sample: dict[str, Any]) -> dict[str, str]:
    """One of `generations`, by label: the prompt, any reference, and each model's answer, marked if it was scored."""
    marks = {
        name: " (right)" if is_right else " (wrong)" for name, is_right in sample.get("correct", {}).items()
    }
    return {name + marks.get(name, ""): text for name, text in sample.items() if isinstance(text, str)}

"""answers.csv: a line for each held-out prompt, safe to open in a spreadsheet."""

import csv
import io
import json
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tt_ext.answers.measuring import Measured
from tt_ext.answers.metrics import as_text, reference_text
from tt_ext.answers.questions import Question
from tt_ext.errors import UserError
from tt_ext.runtime import files
from tt_ext.runtime.console import escape_controls

NAME = "answers.csv"
_LONGEST_CELL = 32_000  # Excel holds 32,767 units of UTF-16, and spills more into the next line.


def check_may_replace(folder: Path) -> None:
    """Users add their own notes to this file, so one that has changed is theirs."""
    path = folder / NAME
    is_ours = path.is_file() and files.read_manifest(folder).get(NAME) == files.checksum(path)
    if os.path.lexists(path) and not is_ours:
        raise UserError(f"{path} is not as tt_ext wrote it, so it is not replaced. Move it, or delete it.")


def write(
    folder: Path,
    questions: Sequence[Question],
    models: Mapping[str, Measured],
    generations: Sequence[Mapping[str, Any]],
) -> Path:
    ours = [
        _our_cells(index, questions[index], models, found["scores"])
        for index, found in enumerate(generations)
    ]
    columns = list(dict.fromkeys(name for line in ours for name in line))
    theirs = list(dict.fromkeys(name for question in questions for name in question.row))
    text = io.StringIO()
    # With its byte-order mark, Excel reads it as UTF-8.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    text.write("\ufeff")
    writer.writerow(map(_cell, [*(f"row.{name}" if name in columns else name for name in theirs), *columns]))
    for question, line in zip(questions, ours, strict=True):
        writer.writerow(map(_cell, [*map(question.row.get, theirs), *map(line.get, columns)]))
    with files.writing(path := folder / NAME, "Free some space."):
        check_may_replace(folder)
        files.write_text(path, text.getvalue())
        files.add_to_manifest(folder, [NAME], files.read_manifest(folder))
    return path


def _our_cells(
    index: int, question: Question, models: Mapping[str, Measured], scores: Mapping[str, Mapping[str, float]]
) -> dict[str, Any]:
    cells = {
        "origin": question.origin,
        "asked": question.messages[-1]["content"],
        "reference_answer": reference_text(question),
    }
    for name, model in models.items():
        if model.answers:
            answer = model.answers[index]
            cells[f"{name}.answer"] = as_text(answer.content, answer.tool_calls)
    return cells | {f"{name}.{key}": score for name, own in scores.items() for key, score in own.items()}


def _cell(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15:
        return value
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = escape_controls(text.replace("\r\n", "\n"))
    if len(units := text.encode("utf-16-le", "replace")) > 2 * _LONGEST_CELL:
        text = f"{units[: 2 * _LONGEST_CELL].decode('utf-16-le', 'ignore')} [cut]"
    # A spreadsheet may skip white space, and take a full-width sign for the plain one.
    starts_formula = unicodedata.normalize("NFKC", text.lstrip()[:1]) in ("=", "+", "-", "@")
    return f"'{text}" if starts_formula else text

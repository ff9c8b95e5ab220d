"""metrics.jsonl: one line of strict JSON for each step and each validation."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tt_ext.errors import UserError
from tt_ext.runtime import files

Line = dict[str, Any]


class MetricsFile:
    def __init__(self, output_dir: Path) -> None:
        self.path = output_dir / "metrics.jsonl"

    def read(self) -> list[Line]:
        """Leaves out a last line that a kill cut short."""
        if not self.path.is_file():
            return []
        lines = []
        for number, text in enumerate(self.path.read_bytes().split(b"\n")[:-1], 1):
            try:
                lines.append(json.loads(text))
            except ValueError as error:
                raise UserError(f"{self.path}, line {number}: not valid JSON. Delete that line.") from error
        return lines

    def cut_back(self, step: int) -> list[Line]:
        """Keep the lines up to and including a step."""
        kept = [line for line in self.read() if line["step"] <= step]
        with self._writing():
            files.write_text(self.path, "".join(files.to_json(line) + "\n" for line in kept))
        return kept

    def append(self, line: Line) -> None:
        with self._writing(), self.path.open("a", encoding="utf-8") as file:
            file.write(files.to_json(line) + "\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with files.writing(self.path, "Free some space, then add resume_from_checkpoint=True."):
            yield

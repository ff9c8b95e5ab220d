"""Runs the benchmarks, and writes the tables and the plot that docs/benchmarks.md shows."""

import argparse
import importlib
import json
import tempfile
from pathlib import Path

from benchmarks.common import HERE, machine

PARTS = ("steps", "loss", "data", "quantized", "guard", "implementations", "gpt2", "export")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="GSM8K's train.jsonl, or any JSONL of question and answer")
parser.add_argument("--only", nargs="*", choices=PARTS, default=PARTS, help="the others keep their figures")
arguments = parser.parse_args()

file = HERE / "results.json"
for part in arguments.only:
    with tempfile.TemporaryDirectory() as scratch:
        figures = importlib.import_module(f"benchmarks.{part}").measure(
            arguments.data.resolve(), Path(scratch)
        )
    results = json.loads(file.read_text()) if file.exists() else {}
    results[part] = {"machine": machine(), "figures": figures}
    file.write_text(json.dumps(results, indent=1) + "\n")
importlib.import_module("benchmarks.publish").publish(json.loads(file.read_text()))

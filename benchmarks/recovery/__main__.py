"""Runs the trials that FOLDER lacks, prints the tables, and draws quality against time. docs/recipes.md has the method.

With --publish it uses the results that the repository stores, and rewrites that page's tables and plot.
"""

import argparse
import hashlib
import json
import re
import sys
from pathlib import Path

from benchmarks.common import HERE
from benchmarks.recovery import plan
from benchmarks.recovery.outcome import Outcome, plot, read_results
from benchmarks.recovery.runner import Runner
from benchmarks.recovery.tasks import Reasoning, Text

STORED, DOCS = HERE / "recovery/results", HERE.parent / "docs"
_FLAGS_OF_A_FOLDER = ("model", "scale", "batch_scale", "held_out_scale", "teacher_steps")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument(
        "pages", type=Path, help="LlamaFactory's c4_demo.jsonl, or any JSONL with a `text` column"
    )
    parser.add_argument("folder", type=Path, help="for the results and the models, which take about 25 GB")
    parser.add_argument("--tasks", nargs="+", choices=plan.SWEEPS, default=list(plan.SWEEPS))
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama with a tied head, in one file"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiplies the time of a run, and its rows")
    parser.add_argument("--batch-scale", type=int, default=1, help="multiplies the rows of an update")
    parser.add_argument(
        "--held-out-scale", type=int, default=1, help="multiplies the held-out pages and problems"
    )
    parser.add_argument("--teacher-steps", type=int, default=Reasoning.teacher_steps)
    parser.add_argument("--seeds", type=int, default=3, help="for the finalists")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    if arguments.seeds < 2 or min(arguments.scale, arguments.batch_scale, arguments.held_out_scale) < 1:
        parser.error("The finalists need at least two seeds, and a scale must be at least 1.")
    if not arguments.pages.is_file():
        parser.error(f"{arguments.pages} is not a file.")
    return arguments


def check_folder(arguments):
    """A trial's name does not hold these flags, so results of other ones must not pass for theirs."""
    flags = {name: getattr(arguments, name) for name in _FLAGS_OF_A_FOLDER}
    flags["pages"] = hashlib.sha256(arguments.pages.read_bytes()).hexdigest()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = [arguments.folder / "flags.json", *[STORED / "flags.json"] * arguments.publish]
    for file in files:
        if file.exists() and (stored := json.loads(file.read_text())) != flags:
            sys.exit(
                f"{file.parent} has results for {stored}. Give those flags and pages, or use another folder."
            )
    if not files[0].exists() and any(arguments.folder.iterdir()):
        sys.exit(f"{arguments.folder} holds other files. Name a new or empty folder.")
    for file in files:
        file.write_text(json.dumps(flags, indent=1) + "\n")


def build_task(name, arguments):
    folder, kind = arguments.folder.resolve() / name, {"text": Text, "reasoning": Reasoning}[name]
    held_out = {split: arguments.held_out_scale * getattr(kind, split) for split in ("select", "report")}
    if kind is Text:
        return Text(folder, arguments.model, arguments.pages.resolve(), **held_out)
    prompts = arguments.scale * Reasoning.prompts
    return Reasoning(folder, arguments.model, arguments.teacher_steps, prompts, **held_out)


def main():
    arguments = parse_arguments()
    check_folder(arguments)
    outcomes, tables = [], {}
    for name in arguments.tasks:
        task = build_task(name, arguments)
        file = (STORED if arguments.publish else arguments.folder) / f"{name}.jsonl"
        sweep = [plan.scaled(x, arguments.scale, arguments.batch_scale) for x in plan.SWEEPS[name]]
        choices = plan.run(Runner(task, arguments.scale * plan.SECONDS, file), sweep, arguments.seeds)
        outcomes.append(outcome := Outcome(name, task.metric, read_results(file), choices, arguments.seeds))
        tables[name] = f"{outcome.comparison()}\n\n{outcome.differences()}"
        tables[f"{name} sweep"] = outcome.sweep(sweep)
        tables[f"{name} rates"] = outcome.sweep(choices.rate_sweep)
    print(*tables.values(), sep="\n\n")
    plot(outcomes, (DOCS if arguments.publish else arguments.folder) / "recovery.png")
    if arguments.publish:
        page = (DOCS / "recipes.md").read_text()
        for part, text in tables.items():
            between = rf"(?s)(?<=<!-- {part} -->).*(?=<!-- end of {part} -->)"
            page = re.sub(between, lambda _, text=text: f"\n{text}\n", page)
        (DOCS / "recipes.md").write_text(page)


if __name__ == "__main__":
    main()

"""Does the verdict tell bad students from good ones? python -m benchmarks.verdict alpaca_en_demo.json FOLDER

The good student is the tutorial's. Two more are fine-tuned to fail: one repeats its first sentence, and one gives
fluent answers to other questions. Each is evaluated as a run of its own, on the same prompts.
"""

import argparse
import json
import shutil
from pathlib import Path

from benchmarks.common import BASELINE, TUNE, run, write_lines

_LIMIT = "generate.max_new_tokens=256"
_OTHER_ANSWERS = 6  # so few that a short run learns to give them whatever it is asked


def _recipe(name, *overrides):
    run([*TUNE, f"tt_ext/{name}", "--config", BASELINE, *overrides])


def _evaluated(folder, *overrides):
    _recipe("evaluate", f"output_dir={folder}", _LIMIT, *overrides)
    record = json.loads((folder / "evaluation.json").read_text())
    print(f"{folder.name}:", *record["verdict"]["sentences"], sep="\n  ", flush=True)
    return record


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    data, folder = arguments.data.resolve(), arguments.folder.resolve()
    rows, good, again = json.loads(data.read_text()), folder / "good", "resume_from_checkpoint=True"

    _recipe("kd_distributed", f"data={data}", "val_data=0.04", "max_steps=30", f"output_dir={good}", again)
    shutil.copytree(good / "final", folder / "copy", dirs_exist_ok=True)
    record = _evaluated(good, f"evaluate.models.copy={folder / 'copy'}")
    outcomes = {each["model"]: each["outcome"] for each in record["comparisons"] if each["model"] == "copy"}

    numbers = {int(row["origin"].rpartition(" ")[2]) - 1 for row in record["generations"]}
    held_out = write_lines(folder / "held_out.jsonl", [rows[number] for number in sorted(numbers)])
    training = [row for number, row in enumerate(rows) if number not in numbers]
    fluent = [row["output"] for row in training if 150 < len(row["output"]) < 300][:_OTHER_ANSWERS]
    spoilt = {
        "repeats": [row | {"output": f"{row['output'][:100].partition('.')[0]}. " * 12} for row in training],
        "off_topic": [row | {"output": fluent[n % len(fluent)]} for n, row in enumerate(training)],
    }
    for name, bad_rows in spoilt.items():
        settings = [
            f"data={write_lines(folder / f'{name}.jsonl', bad_rows)}",
            "val_data=null",
            "max_steps=25",
        ]
        settings += ["teacher=null", "kd_ratio=0", "optimizer.lr=2e-3", f"output_dir={folder / name}", again]
        _recipe("kd_distributed", *settings)
        # The untrained student's answers are stored by its weights, so they serve every run.
        shutil.copytree(good / ".evaluation/models", folder / name / ".evaluation/models", dirs_exist_ok=True)
        outcomes[name] = _evaluated(folder / name, f"val_data={held_out}")["verdict"]["outcome"]
    expected = {"copy": "not distinguishable", "repeats": "worse", "off_topic": "worse"}
    raise SystemExit(None if outcomes == expected else f"Expected {expected}, and found {outcomes}.")


if __name__ == "__main__":
    main()

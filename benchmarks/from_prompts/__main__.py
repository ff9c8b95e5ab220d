"""Runs what is missing from RESULTS, one process at a time, and prints the table of docs/tutorial.md.

python -m benchmarks.from_prompts RESULTS [--methods NAME ...] [--seeds N ...]
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.common import STUDENT, TEACHER, read_lines, write_lines
from benchmarks.from_prompts import methods, task
from tt_ext.runtime.console import table

SECONDS = 60  # of CPU time for each run, the teacher's answering included
ANSWERED_PROMPTS = 80
METHODS = {
    "fine_tuning": "plain fine-tuning (TRL's `SFTTrainer`)",
    "stock_kd": "stock torchtune KD",
    "trl_on_policy": "TRL's `DistillationTrainer`",
    "off_policy": "tt_ext, off-policy",
    "on_policy": "tt_ext, on-policy",
}


def greedy_answers(model, numbers):
    """By transformers alone: each answer's text, and whether it stopped."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        list(map(task.prompt, numbers)), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.eval().generate(**inputs, do_sample=False, max_new_tokens=task.MAX_NEW_TOKENS)
    answers = output[:, inputs["input_ids"].shape[1] :]
    stopped = (answers == tokenizer.eos_token_id).any(1).tolist()
    return list(zip(tokenizer.batch_decode(answers, skip_special_tokens=True), stopped, strict=True))


def score(model):
    _, held_out = task.numbers(seed=0)
    texts, stopped = zip(*greedy_answers(model, held_out), strict=True)
    return {
        "exact_match": statistics.mean(map(task.is_right, texts, held_out)),
        "stop_rate": statistics.mean(stopped),
        "answers": texts,
    }


def teachers_answers(seed):
    teacher, numbers = methods.load(TEACHER), task.numbers(seed)[0][:ANSWERED_PROMPTS]
    started = time.process_time()
    answers = zip(numbers, greedy_answers(teacher, numbers), strict=True)
    rows = [task.chat(number, text) for number, (text, stopped) in answers if stopped]
    return {"seconds": time.process_time() - started, "rows": rows}


def train_and_score(method, seed, answered):
    rows = answered["rows"] if answered else [{"messages": task.prompt(n)} for n in task.numbers(seed)[0]]
    charged = answered["seconds"] if answered else 0
    clock = methods.Clock(SECONDS - charged)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_lines(Path(scratch) / "rows.jsonl", rows)
        model = getattr(methods, method)(data, seed, clock, Path(scratch) / "run")
        return {"seconds": charged + clock.seconds, "steps": clock.steps, **score(model)}


def measure(file, name, work):
    """The stored result of that name. If there is none, a new process computes it."""

    def compute():
        torch.set_num_threads(1)
        result = {"name": name, **work()}
        with file.open("a") as results:
            results.write(json.dumps(result) + "\n")

    if name not in stored(file):
        process = multiprocessing.get_context("fork").Process(target=compute)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{name} failed.")
    return stored(file)[name]


def stored(file):
    return {line["name"]: line for line in read_lines(file)} if file.exists() else {}


def summary(results):
    before, teacher = (results[name]["exact_match"] for name in ("student", "teacher"))
    rows = [("the student before", f"{before:.1%}", "", "", "", "")]
    for method, label in METHODS.items():
        runs = [results[name] for name in sorted(results) if name.partition("/")[0] == method]
        if runs:
            match, steps, seconds = (
                statistics.mean(run[key] for run in runs) for key in ("exact_match", "steps", "seconds")
            )
            by_seed = ", ".join(f"{100 * run['exact_match']:.1f}" for run in runs)
            closed = (match - before) / (teacher - before)
            rows.append((label, f"{match:.1%}", by_seed, f"{closed:.0%}", f"{steps:.0f}", f"{seconds:.0f}"))
    rows.append(("the teacher", f"{teacher:.1%}", "", "", "", ""))
    return table(("", "exact match", "by seed", "gap closed", "steps", "CPU seconds"), rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.from_prompts", description=__doc__)
    parser.add_argument("results", type=Path, help="a JSONL file, which gets each result as it ends")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    file = arguments.results
    for name, source in {"teacher": TEACHER, "student": STUDENT}.items():
        measure(file, name, lambda source=source: score(methods.load(source)))
    for seed in arguments.seeds:
        for method in arguments.methods:
            answered = None
            if not method.endswith("on_policy"):
                answered = measure(file, f"answers/{seed}", lambda seed=seed: teachers_answers(seed))
            run = method, seed, answered
            measure(file, f"{method}/{seed}", lambda run=run: train_and_score(*run))
    print(summary(stored(file)))


if __name__ == "__main__":
    main()

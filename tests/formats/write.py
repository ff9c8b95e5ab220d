"""Stores one of everything that a user may keep: python tests/formats/write.py FOLDER

Run it once when a format version is raised, and copy FOLDER beside the others. Never change an old one.
"""

import contextlib
import runpy
import shutil
import sys
from pathlib import Path

FIRST = Path(__file__).resolve().with_name("v1")


def tune_run(recipe, *overrides):
    sys.argv = [recipe, "--config", "config.yaml", *overrides]
    runpy.run_module(f"tt_ext.{recipe}", run_name="__main__")


folder = Path(sys.argv[1])
folder.mkdir()
with contextlib.chdir(folder):
    for name in ("student", "teacher"):
        shutil.copytree(FIRST / name, name)
    for name in ("chats.jsonl", "config.yaml"):
        shutil.copyfile(FIRST / name, name)
    # So that the incident and the caches hold a teacher view of each document.
    with Path("config.yaml").open("a") as config:
        config.write("teacher_prompt: Be brief.\n")
        config.write(
            "generate: {output: answers.jsonl, samples: 2, max_new_tokens: 4, keep_unfinished: true}\n"
        )
    tune_run("kd_distributed")
    tune_run("evaluate")
    tune_run("cache_teacher", "teacher_cache=exact")
    tune_run("cache_teacher", "teacher_cache=top_k", "teacher_cache_top_k=4")
    shutil.rmtree("run/final")

    # A job of `generate` that was killed in the middle of its fourth answer.
    shutil.copyfile(FIRST.with_name("generate_v1") / "prompts.jsonl", "prompts.jsonl")
    tune_run("generate", "data=prompts.jsonl")
    Path("answers.jsonl").rename("expected.jsonl")
    (answers,) = Path(".answers.jsonl.progress").glob("answers_*.jsonl")
    lines = answers.read_text().splitlines(keepends=True)
    answers.write_text("".join(lines[:3]) + lines[3][:30])
    for file in [Path("run/report.html"), *Path().rglob(".lock")]:
        file.unlink()

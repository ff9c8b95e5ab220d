"""A user's script under torchrun. Each rank writes what its calls gave to FOLDER/rank_N.json."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from support.runs import CONFIG, demo_chats
from tt_ext import api
from tt_ext.report import charts


def length(*, completion, teacher_completion, **_):
    return len(completion) + len(teacher_completion) / 100


def settings(student, teacher, folder):
    rows = demo_chats(15)
    given = {
        "student": student,
        "teacher": teacher,
        "output_dir": folder,
        "data": rows[:12],
        "val_data": rows[12:],
    }
    given |= {
        "max_steps": 4,
        "run_val_every_n_steps": 1,
        "generate.max_new_tokens": 4,
        "frozen_weights": "shard",
    }
    # The weights hardly move, so the metric stays as it is.
    return given | {"metric_for_best_model": length, "early_stopping_patience": 2, "optimizer.lr": 1e-9}


class Fails:
    def on_step(self, metrics):
        raise ValueError("no")


if __name__ == "__main__":
    charts.CHARTS = ()
    student, teacher, root = map(Path, sys.argv[1:])
    given, seen = settings(student, teacher, root / "run"), []
    # The second is refused by rank 0 alone, which finds the first run's files.
    for callbacks in ([Fails()], []):
        try:
            api.distill(CONFIG, given, callbacks=callbacks)
        except api.UserError as error:
            seen += [str(error), dist.is_initialized()]
    result = api.distill(CONFIG, given | {"resume_from_checkpoint": True})
    seen += [result.stopped_early, result.metrics["val_length"], dist.is_initialized()]
    prompts = [{"id": n, "prompt": f"Is it {n}?"} for n in range(3)]
    answering = {"data": prompts, "generate.output": root / "answers.jsonl", "generate.keep_unfinished": True}
    seen.append([row["id"] for row in api.generate(CONFIG, given | answering).examples])
    (root / f"rank_{os.environ['RANK']}.json").write_text(json.dumps(seen))

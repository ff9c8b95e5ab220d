"""Trains one of our files on one thread, and writes it to RESULTS/runs/ with the CPU time that its training took.

python -m benchmarks.qat.training DATA RESULTS NAME [key=value ...]

`python -m benchmarks.qat DATA RESULTS --add NAME=PATH` then measures it. The step counts give `distilled` and
`fine_tuned` about the same time. `distilled` also keeps step 1, whose learning rate is 0: the calibrated start alone.
"""

import argparse
import random
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.common import STUDENT, write_lines
from benchmarks.qat import split
from tt_ext.runtime.files import write_json
from tt_ext.training import distill
from tt_ext.training.calibration import Calibration
from tt_ext.training.trainer import Trainer

NO_TEACHER = ("teacher=null", "kd_ratio=0")
RUNS = {
    "distilled": ("qat.calibration_tokens=12288", "max_steps=10"),
    "fine_tuned": (*NO_TEACHER, "qat.calibration_tokens=0", "max_steps=36"),
    "w4a16_distilled": ("qat.scheme=w4a16", "qat.calibration_tokens=8192", "max_steps=3"),
}
CHATS = 80  # about a quarter of the tokens


def write_data(data, file):
    """The start of each page, since that is what is measured, and some chats."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
    starts = [tokenizer.decode(tokenizer.encode(text)[: split.CONTEXT - 2]) for text in split.pages(data)[0]]
    rows = [{"text": text} for text in starts] + [{"messages": x} for x in split.chats(data)[0][:CHATS]]
    random.Random(0).shuffle(rows)
    return write_lines(file, rows)


def timed(owner, method, seconds):
    """Adds the CPU time of each call to `seconds[method]`."""
    original = getattr(owner, method)

    def run(*arguments):
        started = time.process_time()
        result = original(*arguments)
        seconds[method].append(time.process_time() - started)
        return result

    return mock.patch.object(owner, method, run)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("name", choices=RUNS)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    folder, seconds = arguments.results / "runs" / arguments.name, defaultdict(list)
    if (record := folder.with_suffix(".json")).exists():
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    settings = [f"data={write_data(arguments.data, folder.with_suffix('.jsonl'))}", f"output_dir={folder}"]
    settings += ["val_data=null", "keep_last_n_checkpoints=null", "save_every_n_minutes=null"]
    settings += [*RUNS[arguments.name], *arguments.overrides]

    def is_calibrated_start(trainer, _outcome):
        return trainer.state.step == 1 and arguments.name == "distilled"

    with (
        timed(Calibration, "before_step", seconds),
        timed(Trainer, "_train_step", seconds),
        mock.patch.object(Trainer, "_is_worth_a_checkpoint", is_calibrated_start),
    ):
        distill("cpu_135M_to_q4_0", settings)
    times = {"calibration": sum(seconds["before_step"]), "steps": sum(seconds["_train_step"])}
    write_json(record, times | {"process": time.process_time(), "settings": settings})
    print(f"{arguments.name}: CPU seconds {times}")


if __name__ == "__main__":
    main()

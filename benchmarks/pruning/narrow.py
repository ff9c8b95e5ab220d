"""Three ways to a small model for one narrow task, on the plot of `tt_ext/compress`.

LLAMA_CPP=PREFIX LLAMA_CPP_SOURCE=CLONE python -m benchmarks.pruning.narrow RESULTS

They are SmolLM2-360M-Instruct compressed, SmolLM2-135M-Instruct distilled for the same CPU time, and the 360M in
llama.cpp's own Q4_0. After a kill, the same command goes on.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

from benchmarks import number_words as task
from benchmarks.common import STUDENT, TEACHER, run, write_lines
from tt_ext import api
from tt_ext.runtime.hub import model_folder
from tt_ext.stages import run as stages

_TIMED_STEPS = 4


def settings_for(folder, prompts, held_out):
    training, measured = task.numbers()
    settings = {
        "teacher": TEACHER,
        "data": str(folder / "answers.jsonl"),
        "val_data": str(
            write_lines(folder / "held_out.jsonl", [task.chat(n, str(n)) for n in measured[:held_out]])
        ),
        "answer_pattern": r"\d+",
        "tokenizer": {"max_seq_len": 192},
        "generate": {"max_new_tokens": 24},
        "optimizer": {"fused": True},
        "seed": 0,
    }
    if not (folder / "answers.jsonl").exists():
        rows = write_lines(
            folder / "prompts.jsonl", [{"messages": task.prompt(n)} for n in training[:prompts]]
        )
        changes = {
            "data": rows,
            "val_data": None,
            "generate.output": settings["data"],
            "generate.temperature": 0,
        }
        api.generate(settings | {"student": TEACHER, "output_dir": str(folder / "generate")}, changes)
    return settings


def plain_q4_0(folder):
    if not (file := folder / "teacher-q4_0.gguf").exists():
        converter, half = (
            Path(os.environ["LLAMA_CPP_SOURCE"]) / "convert_hf_to_gguf.py",
            folder / "teacher.gguf",
        )
        run([sys.executable, converter, model_folder(TEACHER, weights=True), "--outfile", half])
        run([Path(os.environ["LLAMA_CPP"]) / "bin/llama-quantize", half, file, "Q4_0", 1])
    return file


def seconds_to_compress(config, folder):
    """Of its stages, without the evaluation, which waits for the other models."""
    record = folder / "seconds.json"
    if not record.exists():
        started = time.process_time()
        with mock.patch.object(stages, "evaluate", side_effect=StopIteration), suppress(StopIteration):
            api.compress(config)
        record.write_text(json.dumps(time.process_time() - started))
    return json.loads(record.read_text())


class StepTimer:
    def __init__(self):
        self.times = []

    def on_step(self, _metrics):
        self.times.append(time.process_time())


def distil_small(settings, folder, seconds):
    """With the defaults, for as many steps as fit into `seconds`. A short run measures a step first."""
    config = settings | {"student": STUDENT, "val_data": None, "output_dir": str(folder / "small")}
    if not (folder / "small/final").exists():
        timer, started = StepTimer(), time.process_time()
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            api.distill(config, {"max_steps": _TIMED_STEPS, "output_dir": trial}, callbacks=[timer])
        step = (timer.times[-1] - timer.times[0]) / (_TIMED_STEPS - 1)
        overhead, started = time.process_time() - started - _TIMED_STEPS * step, time.process_time()
        steps = round((seconds - overhead) / step)
        api.distill(config, {"max_steps": steps, "resume_from_checkpoint": True})
        print(f"The 135M had {steps} steps in {time.process_time() - started:.0f} s.", flush=True)
    return folder / "small/final"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--prompts", type=int, default=96)
    parser.add_argument("--held-out", type=int, default=48)
    parser.add_argument("--params", default="200M")
    arguments = parser.parse_args()
    (folder := arguments.results).mkdir(parents=True, exist_ok=True)
    settings = settings_for(folder, arguments.prompts, arguments.held_out)
    config = settings | {
        "output_dir": str(folder / "compress"),
        "prune": {"params": arguments.params, "samples": 32, "candidates": 3},
        "qat": {"scheme": "q4_0"},
        "compress": {
            # So few, small steps at the default rate undo part of the refit.
            "distill": {"max_steps": 4, "optimizer": {"lr": 1e-5}},
            "qat": {"max_steps": 2, "qat": {"calibration_tokens": 1024}},
        },
    }
    seconds = seconds_to_compress(config, folder)
    print(f"Compressing took {seconds:.0f} s.", flush=True)
    models = {"135M_distilled": distil_small(settings, folder, seconds), "360M_Q4_0": plain_q4_0(folder)}
    print(api.compress(config, {f"evaluate.models.{name}": path for name, path in models.items()}).report)


if __name__ == "__main__":
    main()

"""What aligning adds to a step: SmolLM2-360M-Instruct into distilgpt2, against the same sizes with one tokenizer.

python -m benchmarks.aligned_step DATA

The baseline's teacher is the same network with the student's tokenizer, and with a head of the student's size.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.common import BASELINE, DEVICE, TEACHER, in_child, machine, reply, wait
from benchmarks.cross_tokenizer import STUDENT, TEMPLATE
from tt_ext.config.loading import load_config
from tt_ext.data.batch import Batch
from tt_ext.runtime.world import World
from tt_ext.training.optimizer import ScheduledOptimizer
from tt_ext.training.setup import build_run
from tt_ext.training.step import TrainingStep, count_tokens

_STEPS = 3  # after one to warm up


def measure(overrides):
    """Whole steps on one pack each, with the index tables built inside the step and not ahead of it."""
    torch.set_num_threads(1)
    clock = time.process_time if DEVICE.type == "cpu" else time.perf_counter
    config = load_config(BASELINE, [f"student={STUDENT}", f"device={DEVICE.type}", *overrides])
    run = build_run(config, World(DEVICE))
    optimizer = ScheduledOptimizer(run.config, run.student.trainable().values(), _STEPS + 1)
    packs, seconds = [run.data.train[number] for number in range(_STEPS + 1)], []
    Path("/proc/self/clear_refs").write_text("5")  # The peak so far is that of loading.
    for pack in packs:
        started = clock()
        metrics = TrainingStep(run, 1, {0: [pack]}, count_tokens([pack]), True).forward_backward(run.mode)
        optimizer.update(metrics.grad_norm)
        wait()
        seconds.append(clock() - started)

    def mean_tokens(batches):
        """As the model runs them, with a shared prefix once."""
        return sum(Batch.of(documents, DEVICE).tokens.numel() for documents in batches) / _STEPS

    reply(
        seconds_per_step=sum(seconds[1:]) / _STEPS,
        peak_gib=int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20,
        student_tokens=mean_tokens(packs[1:]),
        teacher_tokens=mean_tokens([doc.for_teacher for doc in pack] for pack in packs[1:]),
        supervised_tokens=count_tokens(packs[1:]) / _STEPS,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file of chats, or of questions and answers")
    data = parser.parse_args().data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT)
        teacher = transformers.AutoModelForCausalLM.from_pretrained(TEACHER)
        teacher.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        for part in (teacher, tokenizer):
            part.save_pretrained(f"{scratch}/teacher")
        del teacher
        (template := Path(scratch) / "template.jinja").write_text(TEMPLATE)
        common = [f"data={data}", f"output_dir={scratch}/unused", f"tokenizer.chat_template={template}"]
        same, aligned = (
            in_child("benchmarks.aligned_step", "--child", *common, "val_data=null", "shuffle=False", setting)
            for setting in (f"teacher={scratch}/teacher", "teacher_alignment=bytes")
        )
    print(machine())
    for name, baseline in same.items():
        print(f"{name:18}{baseline:10.2f}{aligned[name]:10.2f}{aligned[name] / baseline:8.2f}x")


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()

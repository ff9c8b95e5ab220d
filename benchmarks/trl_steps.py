"""TRL's GKDTrainer, off-policy with forward KL, on our tokens: python -m benchmarks.trl_steps DATA STEPS BATCH...

It is TRL's one trainer that distils off-policy from a local teacher with the same tokenizer.
"""

import sys
import tempfile
import time

import datasets
import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from trl.experimental.gkd import GKDConfig, GKDTrainer

from benchmarks.common import DEVICE, STUDENT, TEACHER, reply, wait
from tt_ext.data import auto_dataset, hf_tokenizer

ROWS_A_STEP = 9  # About what a pack of 2,048 holds.


def collate(rows):
    def padded(lists, value):
        return pad_sequence([torch.tensor(x) for x in lists], batch_first=True, padding_value=value)

    return {
        "input_ids": padded([row["tokens"] for row in rows], 0),
        "attention_mask": padded([[1] * len(row["tokens"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], -100),
    }


class Clock(transformers.TrainerCallback):
    def __init__(self, now=time.perf_counter):
        self.now, self.seconds = now, []

    def on_step_begin(self, *_args, **_kwargs):
        self.started = self.now()

    def on_step_end(self, *_args, **_kwargs):
        wait()
        self.seconds.append(self.now() - self.started)


def train(rows, steps, batch_size, scratch):
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (STUDENT, TEACHER)
    )
    student.config.use_cache = teacher.config.use_cache = False
    rows_a_step, clock = min(ROWS_A_STEP, len(rows)), Clock()
    settings = GKDConfig(
        scratch,
        lmbda=0.0,
        beta=0.0,
        temperature=1.0,
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=rows_a_step // batch_size,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=DEVICE.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    trainer = GKDTrainer(
        student,
        teacher,
        settings,
        collate,
        datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(STUDENT),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets, task_type="CAUSAL_LM"),
        callbacks=[clock],
    )
    trainer.train()
    counts = [sum(label != -100 for label in row["labels"]) for row in rows]
    return [
        {"kd_loss": line["loss"], "tokens_per_second": sum(counts[n * rows_a_step :][:rows_a_step]) / seconds}
        for n, (line, seconds) in enumerate(zip(trainer.state.log_history, clock.seconds, strict=False))
    ]


if __name__ == "__main__":
    data, steps, *batch_sizes = sys.argv[1:]
    rows = list(auto_dataset(hf_tokenizer(STUDENT), data))
    with tempfile.TemporaryDirectory() as scratch:
        by_batch_size = {size: train(rows, int(steps), int(size), scratch) for size in batch_sizes}
    best = max(by_batch_size, key=lambda size: by_batch_size[size][-1]["tokens_per_second"])
    reply(steps=by_batch_size[best], batch_size=best)

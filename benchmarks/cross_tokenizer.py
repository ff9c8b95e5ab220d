"""Distils SmolLM2-360M-Instruct into distilgpt2, beside plain fine-tuning and TRL's GOLD, on the same rows.

python -m benchmarks.cross_tokenizer FOLDER [--seeds 0 1 2] [--methods fine-tuning gold bytes]

Each result is written to FOLDER as it ends, and is not computed again. `--time-on GSM8K.jsonl` also times a few
steps on those longer answers.
"""

import argparse
import json
import math
import random
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks.common import TEACHER, machine, read_lines, write_lines
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on
from tt_ext.training import distill
from tt_ext.training.trainer import Trainer

STUDENT = "distilbert/distilgpt2"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}Answer:\n{{ m.content }}{{ eos_token }}"
    "{% else %}{{ m.content }}\n{% endif %}{% endfor %}{% if add_generation_prompt %}Answer:\n{% endif %}"
)
_TRAINING_ROWS, _HELD_OUT_ROWS, _TEST_PROMPTS = 160, 48, 120
_BATCH_SIZE, _LEARNING_RATE, _MAX_NEW_TOKENS = 4, 1e-4, 20
_TIMED_STEPS = 5
_CPU = torch.device("cpu")

_NAMES = ("Tom", "Anna", "Priya", "Mateo", "Olga", "Kenji", "Sara", "Omar", "Lucy", "Ivan", "Nadia", "Felix")
_COLORS = ("red", "blue", "green", "yellow", "black", "white", "purple", "orange", "pink", "brown")
_THINGS = ("cup", "hat", "pen", "book", "lamp", "kite", "coin", "sock", "ball", "chair", "stamp", "spoon")


def make_task(rng):
    """A question about two facts, its right answer, and a pattern whose first match in a reply is its answer."""
    names, colors, things = (rng.sample(words, 2) for words in (_NAMES, _COLORS, _THINGS))
    counts, asked = rng.sample(range(2, 200), 2), rng.randrange(2)
    match rng.randrange(3):
        case 0:
            facts = f"{names[0]} has {counts[0]} {things[0]}s and {counts[1]} {things[1]}s."
            return f"{facts} How many {things[asked]}s?", str(counts[asked]), r"\d+"
        case 1:
            facts = f"The {things[0]} is {colors[0]} and the {things[1]} is {colors[1]}."
            return f"{facts} What color is the {things[asked]}?", colors[asked], "|".join(_COLORS)
        case _:
            facts = f"{names[0]} has a {things[0]} and {names[1]} has a {things[1]}."
            return f"{facts} Who has the {things[asked]}?", names[asked], "|".join(_NAMES)


def tasks(count, seed):
    rng = random.Random(seed)
    return [make_task(rng) for _ in range(count)]


@torch.no_grad()
def generate(model, tokenizer, questions, **sampling):
    """Each question's answer, and whether it ended by itself."""
    answers = []
    for start in range(0, len(questions), 64):
        chats = [[{"role": "user", "content": question}] for question in questions[start : start + 64]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        with computing_on(ExecutionMode(), _CPU):
            output = model.generate(
                **inputs, max_new_tokens=_MAX_NEW_TOKENS, pad_token_id=tokenizer.eos_token_id, **sampling
            )
        for tokens in output[:, inputs["input_ids"].shape[1] :].tolist():
            answers.append(
                (tokenizer.decode(tokens, skip_special_tokens=True), tokenizer.eos_token_id in tokens)
            )
    return answers


def load(source):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(source, padding_side="left")


def prepare(folder):
    """Writes the student with a chat template and no dropout, and the teacher's finished answers."""
    if (folder / "held_out.jsonl").is_file():
        return
    student, tokenizer = load(STUDENT)
    student.config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    student.save_pretrained(folder / "student")
    tokenizer.save_pretrained(folder / "student")

    teacher, rows, asked = load(TEACHER), [], 0
    torch.manual_seed(0)
    while len(rows) < _TRAINING_ROWS + _HELD_OUT_ROWS:
        questions = [question for question, _, _ in tasks(asked + 64, seed=0)[asked:]]
        answers = generate(*teacher, questions, do_sample=True, temperature=0.7, top_k=0)
        asked += len(questions)
        rows += [
            {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
            for question, (answer, has_ended) in zip(questions, answers, strict=True)
            if has_ended
        ]
        print(f"{len(rows)} finished answers to {asked} questions", flush=True)
    write_lines(folder / "training.jsonl", rows[:_TRAINING_ROWS])
    write_lines(folder / "held_out.jsonl", rows[_TRAINING_ROWS:][:_HELD_OUT_ROWS])


def train_ours(folder, data, scratch, *overrides):
    """The trained model, and the CPU seconds of each step."""
    seconds, train_step = [], Trainer._train_step

    def timed(*args, **kwargs):
        started = time.process_time()
        outcome = train_step(*args, **kwargs)
        seconds.append(time.process_time() - started)
        return outcome

    settings = [
        f"student={folder / 'student'}",
        f"data={data}",
        f"output_dir={scratch / 'run'}",
        f"batch_size={_BATCH_SIZE}",
        f"optimizer.lr={_LEARNING_RATE}",
        "optimizer.fused=True",
        "lr_scheduler=torchtune.training.get_cosine_schedule_with_warmup",
        "lr_scheduler.num_warmup_steps=2",
        "model.lora_rank=null",
        "dataset.packed=False",
        "shuffle=False",
        "val_data=null",
        "save_every_n_steps=null",
    ]
    with mock.patch.object(Trainer, "_train_step", timed):
        distill("cpu_360M_to_135M", [*settings, *overrides])
    return load(scratch / "run/final")[0], seconds


def train_gold(folder, data, scratch):
    """GOLD's hybrid loss, off-policy, with the same forward KL and the same weight on the labels as ours."""
    import datasets
    from trl.experimental.gold import GOLDConfig, GOLDTrainer

    from benchmarks.trl_steps import Clock

    clock = Clock(time.process_time)
    settings = GOLDConfig(
        str(scratch),
        teacher_tokenizer_name_or_path=TEACHER,
        use_uld_loss=True,
        uld_use_hybrid_loss=True,
        uld_crossentropy_weight=0.5,
        uld_distillation_weight=0.5,
        lmbda=0.0,
        beta=0.0,
        temperature=1.0,
        num_train_epochs=1,
        per_device_train_batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
        weight_decay=0.01,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    student, tokenizer = load(folder / "student")
    trainer = GOLDTrainer(
        student,
        load(TEACHER)[0],
        settings,
        train_dataset=datasets.Dataset.from_list(read_lines(data)),
        processing_class=tokenizer,
        callbacks=[clock],
    )
    trainer.train()
    return student, clock.seconds


METHODS = {
    "fine-tuning": lambda *paths: train_ours(*paths, "teacher=null", "kd_ratio=0"),
    "gold": train_gold,
    "bytes": lambda *paths: train_ours(*paths, "teacher_alignment=bytes"),
}


@torch.no_grad()
def score(model, folder):
    """Through transformers, for every method. An answer's bits include those of its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "student", padding_side="left")
    model.eval()
    nats = size = 0
    for row in read_lines(folder / "held_out.jsonl"):
        question, answer = row["messages"]
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_dict=False)
        targets = [*tokenizer.encode(answer["content"]), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + targets[:-1]]), logits_to_keep=len(targets)).logits[0]
        nats += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum").item()
        size += len(answer["content"].encode())
    test = tasks(_TEST_PROMPTS, seed=1)
    answers = generate(
        model, tokenizer, [question for question, _, _ in test], do_sample=False, use_cache=True
    )
    correct = sum(
        re.findall(rf"\b(?:{pattern})\b", answer)[:1] == [expected]
        for (_, expected, pattern), (answer, _) in zip(test, answers, strict=True)
    )
    return {"bits_per_byte": nats / math.log(2) / size, "exact_match": correct / len(test)}


def measure(folder, method, seed):
    rows = read_lines(folder / "training.jsonl")
    random.Random(seed).shuffle(rows)
    with tempfile.TemporaryDirectory() as scratch:
        data = write_lines(Path(scratch) / "rows.jsonl", rows)
        model, seconds = METHODS[method](folder, data, Path(scratch))
        return score(model, folder) | {"steps": len(seconds), "cpu_seconds": sum(seconds)}


def median_step_seconds(folder, method, data):
    roles = {"user": "question", "assistant": "answer"}
    rows = [
        {"messages": [{"role": role, "content": row[column]} for role, column in roles.items()]}
        for row in read_lines(data)[: _TIMED_STEPS * _BATCH_SIZE]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        _, seconds = METHODS[method](folder, write_lines(Path(scratch) / "rows.jsonl", rows), Path(scratch))
        return statistics.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--methods", choices=METHODS, nargs="*", default=list(METHODS))
    parser.add_argument("--time-on", type=Path, help="a JSONL file of `question` and `answer`")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    torch.set_num_threads(1)
    prepare(folder)
    for seed in arguments.seeds:
        for method in arguments.methods:
            if not (file := folder / f"{method}_{seed}.json").is_file():
                file.write_text(json.dumps(measure(folder, method, seed)))
    print(machine())
    for method in METHODS:
        results = [json.loads(file.read_text()) for file in sorted(folder.glob(f"{method}_*.json"))]
        for name in ("bits_per_byte", "exact_match", "cpu_seconds") if results else ():
            values = [result[name] for result in results]
            print(f"{method:18}{name:15}{statistics.mean(values):9.3f}  {[round(x, 3) for x in values]}")
    for method in arguments.methods if arguments.time_on else ():
        seconds = median_step_seconds(folder, method, arguments.time_on)
        print(f"{method}: {seconds:.1f} CPU seconds a step on {arguments.time_on.name}", flush=True)


if __name__ == "__main__":
    main()

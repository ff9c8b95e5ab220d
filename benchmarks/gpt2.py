"""A real pair that only transformers' modules run: GPT-2 into DistilGPT2, on GSM8K as plain text."""

from benchmarks import recipes
from benchmarks.common import read_lines, write_lines

_TRAINING_ROWS, _VALIDATION_ROWS, _STEPS = 200, 16, 16


def measure(data, scratch):
    rows = [{"text": f"{row['question']}\n{row['answer']}"} for row in read_lines(data)]
    lines = recipes.ours(
        scratch / "run",
        write_lines(scratch / "train.jsonl", rows[:_TRAINING_ROWS]),
        f"val_data={write_lines(scratch / 'validation.jsonl', rows[-_VALIDATION_ROWS:])}",
        "student=distilbert/distilgpt2",
        "teacher=openai-community/gpt2",
        f"max_steps={_STEPS}",
        "run_val_every_n_steps=8",
    )["steps"]
    names = ("step", "val_loss", "val_class_loss", "val_kd_loss")
    return {
        "validations": [{name: line[name] for name in names} for line in lines if "val_loss" in line],
        "tokens": sum(line["tokens"] for line in lines if "loss" in line),
    }

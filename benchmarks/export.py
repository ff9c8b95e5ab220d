"""How much of a short run's loss gain is left in bf16: in our export, in PEFT's merge, and after a plain cast."""

import sys

import numpy as np
import peft
from transformers import AutoTokenizer

from benchmarks import recipes
from benchmarks.common import STUDENT, read_lines, run, write_lines
from benchmarks.validation_loss import cross_entropy_sum, encode, load, log_probabilities

_STEPS, _TRAINING_ROWS, _SCORED_ROWS, _RESAMPLES = 3, 40, 16, 2000


def measure(data, scratch):
    rows = [{"instruction": row["question"], "output": row["answer"]} for row in read_lines(data)]
    file, tokenizer = (
        write_lines(scratch / "rows.jsonl", rows[:_TRAINING_ROWS]),
        AutoTokenizer.from_pretrained(STUDENT),
    )
    chats = [encode(tokenizer, row) for row in rows[-_SCORED_ROWS:]]
    count = sum(len(tokens) - prompt_length for tokens, prompt_length in chats)

    def losses(model):
        return np.array([cross_entropy_sum(log_probabilities(model, *chat), chat[0]) for chat in chats])

    def train(name, *overrides):
        recipes.ours(
            scratch / name,
            file,
            "teacher=null",
            "kd_ratio=0",
            "optimizer.lr=3e-5",
            f"max_steps={_STEPS}",
            *overrides,
        )
        return scratch / name

    start = losses(load(STUDENT))

    def compare(trained, exported, nearest):
        gain = start - trained
        return {
            "gain": gain.sum() / count,
            "export": _share(start - exported, gain),
            "nearest": _share(start - nearest, gain),
        }

    folder = train("lora")
    unmerged = peft.PeftModel.from_pretrained(load(STUDENT), folder / "adapter")
    merged = peft.PeftModel.from_pretrained(load(STUDENT).bfloat16(), folder / "adapter").merge_and_unload()
    runs = {"LoRA": compare(losses(unmerged), losses(load(folder / "final")), losses(_widened(merged)))}
    folder = train("all", "model.lora_rank=null")
    command = [sys.executable, "-c", "from tt_ext.cli import main; main()", "export", folder]
    run([*command, "--to", folder / "exact", "export_dtype=fp32"])
    exact = load(folder / "exact")
    runs["all weights"] = compare(
        losses(exact), losses(load(folder / "final")), losses(_widened(exact.bfloat16()))
    )
    return {"runs": runs, "chats": len(chats), "tokens": count}


def _widened(model):
    """The weights of a bf16 model, in a fresh fp32 one. Casting the model has also rounded its RoPE frequencies."""
    fresh = load(STUDENT)
    fresh.load_state_dict(model.state_dict())
    return fresh


def _share(kept, gain):
    """With a 95% bootstrap interval over the chats."""
    draws = np.random.default_rng(0).integers(len(gain), size=(_RESAMPLES, len(gain)))
    return [kept.sum() / gain.sum(), *np.quantile(kept[draws].sum(1) / gain[draws].sum(1), [0.025, 0.975])]

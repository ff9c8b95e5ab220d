"""Whole training steps on GSM8K in packs of 2,048: ours, stock torchtune's and TRL's, in turns."""

import statistics
import time

import torch
import torch.nn.functional as F
import transformers

from benchmarks import recipes
from benchmarks.common import DEVICE, STUDENT, TEACHER, agree, in_child, read_lines, wait, write_lines
from tt_ext import models
from tt_ext.data import auto_dataset, hf_tokenizer
from tt_ext.runtime import onednn
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on

_ROWS, _STEPS, _ROUNDS = 54, 3, 2  # The first step of each run is a warm-up.
_PACKS = "tokenizer.max_seq_len=2048"


def measure(data, scratch):
    rows = read_lines(data)
    _check_losses(write_lines(scratch / "one_pack.jsonl", rows[:2]), scratch)
    data, cache = write_lines(scratch / "rows.jsonl", rows[:_ROWS]), f"teacher_cache={scratch / 'cache'}"
    recipes.ours(scratch / "unused", data, cache, recipe="cache_teacher")
    trl_batch = in_child("benchmarks.trl_steps", data, 1, 9, 3, 1)["batch_size"]
    common = (data, _PACKS, f"max_steps={_STEPS}")
    contenders = {
        "stock torchtune": lambda folder: recipes.stock(folder, data, f"max_steps_per_epoch={_STEPS}"),
        "tt_ext": lambda folder: recipes.ours(folder, *common),
        "TRL GKD": lambda _: in_child("benchmarks.trl_steps", data, _STEPS, trl_batch),
        "tt_ext, from the cache": lambda folder: recipes.ours(folder, *common, cache),
    }
    if DEVICE.type == "cpu" and onednn.is_usable():
        contenders["tt_ext, without oneDNN"] = lambda folder: recipes.ours(folder, *common, onednn=False)
    runs = {name: [] for name in contenders}
    for turn in range(_ROUNDS):
        for number, (name, contender) in enumerate(contenders.items()):
            runs[name].append(contender(scratch / f"run_{turn}_{number}"))
            print(name, [round(step["tokens_per_second"], 1) for step in runs[name][-1]["steps"]], flush=True)
    peak, (student, teacher) = _matrix_peak(), _operations_a_supervised_token(data)
    results = {}
    for name, found in runs.items():
        rates = [step["tokens_per_second"] for one in found for step in one["steps"][1:]]
        operations = student + (teacher["head"] if "cache" in name else sum(teacher.values()))
        results[name] = {
            "tokens_per_second": statistics.mean(rates),
            "range": [min(rates), max(rates)],
            "peak_gib": max(one["peak_gib"] for one in found),
            "share_of_peak": statistics.mean(rates) * operations / peak,
        }
    return {"contenders": results, "matrix_peak_gflops": peak / 1e9, "trl_batch_size": int(trl_batch)}


def _check_losses(data, scratch):
    short = "tokenizer.max_seq_len=512"
    (ours,) = recipes.ours(scratch / "ours", data, short)["steps"]
    (stock,) = recipes.stock(scratch / "stock", data, short)["steps"]
    (trl,) = in_child("benchmarks.trl_steps", data, 1, 1)["steps"]
    agree("Class loss against torchtune", ours["class_loss"], stock["class_loss"])
    agree(
        "KL plus the teacher's entropy against torchtune", ours["kd_loss"] + _entropy(data), stock["kd_loss"]
    )
    agree("KL against TRL", ours["kd_loss"], trl["kd_loss"])


@torch.no_grad()
def _entropy(data):
    teacher, rows = transformers.AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32), []
    for sample in auto_dataset(hf_tokenizer(STUDENT), str(data)):
        logits = teacher(torch.tensor([sample["tokens"]])).logits[0, :-1]
        rows.append(
            torch.special.entr(logits[torch.tensor(sample["labels"][1:]) != -100].softmax(-1)).sum(-1)
        )
    return torch.cat(rows).mean().item()


def _operations_a_supervised_token(data):
    """Only the products that the objective needs: no padding, no attention, no LoRA."""
    samples = list(auto_dataset(hf_tokenizer(STUDENT), str(data)))
    labels = [label for sample in samples for label in sample["labels"]]
    tokens_each = len(labels) / sum(label != -100 for label in labels)
    found = []
    for name in (STUDENT, TEACHER):
        with torch.device("meta"):
            model = models.from_pretrained(name)
        body = sum(parameter.numel() for parameter in model.layers.parameters())
        found.append({"body": 2 * body * tokens_each, "head": 2 * model.tok_embeddings.weight.numel()})
    return 2 * sum(found[0].values()), found[1]


def _matrix_peak():
    """The best of torch's default fp32 product and the one that the recipe uses."""
    size, times = 2048 if DEVICE.type == "cpu" else 8192, []
    x = torch.randn(size, size, device=DEVICE)
    for mode in [ExecutionMode(), ExecutionMode(compile=True)] * 20:
        with computing_on(mode, DEVICE):
            started = time.perf_counter()
            F.linear(x, x)
            wait()
            times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)

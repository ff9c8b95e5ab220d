"""The 360M teacher in each scheme: its memory, its speed, and how far its answers move."""

import statistics
import time
from pathlib import Path

import torch

from benchmarks.common import BASELINE, DEVICE, read_lines, wait, write_lines
from tt_ext.config import blocks
from tt_ext.config.loading import load_config
from tt_ext.data import auto_dataset, hf_tokenizer
from tt_ext.data.batch import Batch
from tt_ext.losses.reference import Divergence, divergence_by_token
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World
from tt_ext.teacher.live import SharedBases


def measure(data, scratch: Path):
    teachers = {}
    for scheme in (None, "int8", "fp8", "nf4"):
        config = load_config(BASELINE, [f"teacher_model.quantize={scheme}"])
        teachers[scheme or "fp32"] = teacher = SharedBases((), torch.float32).teacher(
            blocks.teacher_config(config)
        )
        teacher.model.load(LoadOptions(World(DEVICE)))
    file = write_lines(scratch / "rows.jsonl", read_lines(data)[:60])
    packs = auto_dataset(hf_tokenizer(config.student, 1024), str(file), packed=True).packs
    seconds, divergences = ({name: [] for name in teachers} for _ in range(2))
    for number in range(3):
        batch, plain = Batch.of(packs[number], DEVICE), None
        for name, teacher in teachers.items():
            started = time.perf_counter()
            logits = teacher.output(batch, ExecutionMode()).logits()
            wait()
            seconds[name].append(time.perf_counter() - started)
            plain = logits if plain is None else plain
            divergences[name] += divergence_by_token(logits, plain, Divergence()).tolist()
    return {
        name: {
            "weights_gib": sum(p.nbytes for p in teacher.model.module.parameters()) / 2**30,
            "seconds": statistics.median(seconds[name]),
            "kl": statistics.mean(divergences[name]),
            "tokens": len(divergences[name]),
        }
        for name, teacher in teachers.items()
    }

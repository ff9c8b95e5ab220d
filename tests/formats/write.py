"""Stores one of everything that a user may keep: python tests/formats/write.py FOLDER

Run it once when a format version is raised, and copy FOLDER beside the others. Never change an old one.
"""

import contextlib
import shutil
import sys
from pathlib import Path

from tt_ext.config.loading import load_config
from tt_ext.drill.toys import DEMO_CHATS, write_toy
from tt_ext.evaluation.command import evaluate
from tt_ext.training import distill
from tt_ext.training.caching import cache_teacher

CONFIG = """\
student: student
teacher: teacher
data: chats.jsonl
val_data: 0.34
output_dir: run
model: {lora_rank: 2}
optimizer: {lr: 0.01}
guard: {inject: {fault: student_nan, step: 2}}
seed: 0
device: cpu
max_steps: 3
"""

folder = Path(sys.argv[1])
folder.mkdir()
with contextlib.chdir(folder):
    for seed, role in enumerate(("student", "teacher")):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
        write_toy(Path(role), seed=seed, tie_word_embeddings=True, **sizes)
    Path("chats.jsonl").write_text("".join(DEMO_CHATS.read_text().splitlines(keepends=True)[:3]))
    Path("config.yaml").write_text(CONFIG)
    distill("config.yaml")
    evaluate(load_config("config.yaml"))
    cache_teacher(load_config("config.yaml", ["teacher_cache=exact"]))
    cache_teacher(load_config("config.yaml", ["teacher_cache=top_k", "teacher_cache_top_k=4"]))
    for name in ("final", "adapter"):
        shutil.rmtree(Path("run") / name)
    for file in [Path("run/report.html"), *Path().glob("*/.lock")]:
        file.unlink()

"""Shows that a refactor changes no result: python tools/compare_commits.py OLD [NEW]

It trains the same toy runs with both commits, through the public commands only, and compares every step's losses
and gradient norm and the exported weights, bit for bit. Without NEW it takes the working tree.
"""

import argparse
import hashlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TOYS = REPOSITORY / "tests/formats/v1"
FIGURES = ("loss", "class_loss", "kd_loss", "grad_norm", "tokens", "val_loss")
ALL_WEIGHTS = "model.lora_rank=null"
RUNS = {
    "lora": ["model.lora_dropout=0.1", "gradient_accumulation_steps=2"],
    "full": [
        ALL_WEIGHTS,
        "kd_loss={divergence: jsd, temperature: 2}",
        "enable_activation_checkpointing=True",
    ],
    "bf16": ["dtype=bf16", "teacher_model.quantize=int8", "model.train_tokens=[1,2]"],
    "fp16_full": ["dtype=fp16", ALL_WEIGHTS],
    "cached": ["teacher_cache=exact"],
    "cached_top_k": ["teacher_cache=top_k", "teacher_cache_top_k=8"],
    "on_policy": ["on_policy={fraction: 0.5, max_new_tokens: 12}"],
    "guarded": ["guard.inject={fault: student_nan, step: 2}"],
}


def train_all() -> None:
    """Runs inside one commit's code, on each rank."""
    import torch.distributed as dist

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    models = [f"student={TOYS / 'student'}", f"teacher={TOYS / 'teacher'}"]
    for name, overrides in RUNS.items():
        settings = ["--config", "cpu_360M_to_135M", *models, f"output_dir={name}", "max_steps=4", *overrides]
        for recipe in (
            ("cache_teacher", "kd_distributed") if name.startswith("cached") else ("kd_distributed",)
        ):
            sys.argv = [recipe, *settings]
            runpy.run_module(f"tt_ext.{recipe}", run_name="__main__")


def results_of(code: Path, ranks: int, folder: Path) -> dict[str, list[object]]:
    folder.mkdir()
    launcher = (
        ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    )
    environment = {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "TT_EXT_CACHE": str(folder / "cache")}
    finished = subprocess.run(
        [sys.executable, *launcher, str(Path(__file__).resolve()), "--train"],
        cwd=folder,
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if finished.returncode or f"{code}/tt_ext/data/demo_chats.jsonl" not in finished.stdout:
        sys.exit(f"The runs of {code} failed, or used other code:\n{finished.stdout}{finished.stderr}")
    results: dict[str, list[object]] = {}
    for name in RUNS:
        lines = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        weights = hashlib.sha256((folder / name / "final/model.safetensors").read_bytes()).hexdigest()
        results[name] = [*({key: line[key] for key in FIGURES if key in line} for line in lines), weights]
    return results


def checkout(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return REPOSITORY
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    arguments, differing = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        code = {side: checkout(commit, scratch / side) for side, commit in vars(arguments).items()}
        for ranks in (1, 2):
            old, new = (results_of(code[side], ranks, scratch / f"{side}_{ranks}") for side in code)
            for run in RUNS:
                verdict = "the same"
                with suppress(StopIteration):
                    pair = next(pair for pair in zip(old[run], new[run], strict=True) if pair[0] != pair[1])
                    verdict, differing = f"DIFFERS: {pair[0]} became {pair[1]}", differing + 1
                print(f"{run} on {ranks} rank(s): {verdict}", flush=True)
    sys.exit(1 if differing else 0)


if __name__ == "__main__":
    train_all() if sys.argv[1:] == ["--train"] else main()

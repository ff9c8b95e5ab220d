"""Shows that a refactor changes no result: python tools/compare_commits.py OLD [NEW]

It trains the same toy runs with both commits, through the public commands only, and compares every step's losses
and gradient norm and the exported weights, bit for bit. Without NEW it takes the working tree. A commit's results
are kept, so its CPU times may come from a time when the machine was more or less busy.
"""

import argparse
import hashlib
import io
import itertools
import json
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
TOKENIZER = REPOSITORY / "tests/formats/v1/student"
# Besides every figure whose name ends in "loss".
FIGURES = ("step", "grad_norm", "lr", "tokens", "skipped", "completion_length", "aligned")

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 16,
    "intermediate_size": 32,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 2,
}
# Llama runs on torchtune's modules, and the other types on transformers'.
MODELS: dict[str, dict[str, Any]] = {
    "student": {"model_type": "llama", "tie_word_embeddings": True},
    "teacher": {"model_type": "llama", "hidden_size": 32},
    "other_tokenizer": {"model_type": "llama"},
    "gemma": {"model_type": "gemma2", "sliding_window": 12, "final_logit_softcapping": 2.0},
    "moe": {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "router_aux_loss_coef": 0.1,
        "output_router_logits": True,
    },
}

COMMON = ["--config", "cpu_360M_to_135M", "student=student", "teacher=teacher", "max_steps=6"]
ALL_WEIGHTS = "model.lora_rank=null"
ON_POLICY = "on_policy={fraction: 0.5, max_new_tokens: 8}"
RUNS = {
    "lora": ["model.lora_dropout=0.1", "gradient_accumulation_steps=2"],
    "full": [
        ALL_WEIGHTS,
        "kd_loss={divergence: jsd, temperature: 2}",
        "enable_activation_checkpointing=True",
    ],
    "bf16": ["dtype=bf16", "teacher_model.quantize=int8", "model.train_tokens=[1,2]"],
    "fp16_full": ["dtype=fp16", ALL_WEIGHTS],
    "hf_lora": ["student=gemma", "teacher=moe", "dtype=bf16"],
    "hf_moe": ["student=moe", "teacher=gemma", ALL_WEIGHTS],
    "hf_on_policy": ["student=gemma", ON_POLICY],
    "cached": ["teacher_cache=exact"],
    "cached_top_k": ["teacher_cache=top_k", "teacher_cache_top_k=8"],
    "served": ["teacher_url=<token_embed>"],
    "served_top_k": ["teacher_url=<generate>", "teacher_server.top_k=8"],
    "on_policy": [ON_POLICY],
    "teacher_prompt": ["teacher_prompt=Be brief."],
    "aligned": ["teacher=other_tokenizer", "teacher_alignment=bytes"],
    "no_teacher": ["teacher=null", "kd_ratio=0"],
    "guarded": ["guard.inject={fault: student_nan, step: 2}"],
    "resumed": ["model.lora_dropout=0.1", "resume_from_checkpoint=True"],
}

Result = dict[str, Any]


def commands_of(run: str) -> list[list[str]]:
    settings = [*COMMON, f"output_dir={run}", *RUNS[run]]
    commands = [["kd_distributed", *settings]]
    if run.startswith("cached"):
        commands.insert(0, ["cache_teacher", *settings])
    if run == "resumed":
        commands.insert(0, ["kd_distributed", *settings, "max_steps=3"])
    return commands


def write_models() -> None:
    """With transformers alone, so that both commits get the same files."""
    import torch
    import transformers

    for seed, (name, fields) in enumerate(MODELS.items()):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(**SHAPE | fields)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)
        for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(TOKENIZER / file, name)
    path = Path("other_tokenizer/tokenizer.json")
    tokenizer = json.loads(path.read_text())
    del tokenizer["model"]["merges"][60:]
    tokenizer["model"]["vocab"] = {text: n for text, n in tokenizer["model"]["vocab"].items() if n < 360}
    path.write_text(json.dumps(tokenizer))


def start_servers() -> dict[str, str]:
    """The setting that takes the place of each `teacher_url=<task>`."""
    server = runpy.run_path(str(REPOSITORY / "tests/support/servers.py"))["Vllm"]
    return {
        f"teacher_url=<{task}>": f"teacher_url={server('teacher', task=task).start().url}"
        for task in ("token_embed", "generate")
    }


def read_result(folder: Path) -> Result:
    import safetensors

    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {
        "figures": [{k: v for k, v in line.items() if k in FIGURES or k.endswith("loss")} for line in lines],
        "weights": {
            f"{path.parent.name}/{name}": hashlib.sha256(tensor["data"]).hexdigest()[:16]
            for path in (*folder.glob("final/*.safetensors"), *folder.glob("adapter/*.safetensors"))
            for name, tensor in safetensors.deserialize(path.read_bytes())
        },
    }


def train(code: str, runs: list[str]) -> None:
    """Runs on each rank, with one commit's code. All runs share the process, as its imports take longest."""
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import tt_ext

    if not Path(tt_ext.__file__).is_relative_to(code):
        sys.exit(f"tt_ext was imported from {tt_ext.__file__}, and not from {code}.")
    is_main, urls = os.environ.get("RANK", "0") == "0", [dict[str, str]()]
    if is_main:
        write_models()
        urls = [start_servers()]
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        dist.broadcast_object_list(urls)
    clock: list[float] = []
    register_optimizer_step_post_hook(lambda *_: clock.append(time.process_time()))
    for run in runs:
        for command in commands_of(run):
            clock.clear()
            sys.argv = [urls[0].get(word, word) for word in command]
            runpy.run_module(f"tt_ext.{command[0]}", run_name="__main__")
        if is_main:
            seconds = statistics.median(end - start for start, end in itertools.pairwise(clock))
            Path(f"{run}.json").write_text(json.dumps(read_result(Path(run)) | {"seconds": seconds}))


def launch(commit: str | None, runs: list[str], ranks: int) -> dict[str, Result]:
    with tempfile.TemporaryDirectory() as name:
        folder, code = Path(name).resolve(), REPOSITORY
        if commit is not None:
            code = folder / "code"
            with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
                archive.extractall(code, filter="data")
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
        environment = {
            "PYTHONPATH": str(code),
            "TT_EXT_CACHE": str(folder / "cache"),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
        }
        finished = subprocess.run(
            [sys.executable, *(torchrun if ranks > 1 else []), __file__, "--train", str(code), *runs],
            cwd=folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if finished.returncode:
            failed = next((run for run in runs if not (folder / f"{run}.json").exists()), runs[-1])
            sys.exit(f"{finished.stdout[-6000:]}\n{failed} failed with {commit or 'the working tree'}.")
        return {run: json.loads((folder / f"{run}.json").read_text()) for run in runs}


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout


def results_of(commit: str | None, runs: list[str], ranks: int, cache: Path) -> dict[str, Result]:
    if commit is None:
        return launch(None, runs, ranks)
    commit = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    paths = {}
    for run in runs:
        inputs = commands_of(run), SHAPE, MODELS, FIGURES, version("torch"), version("transformers")
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]
        paths[run] = cache / commit[:12] / f"{run}-{ranks}-{key}.json"
    if missing := [run for run in runs if not paths[run].exists()]:
        for run, result in launch(commit, missing, ranks).items():
            paths[run].parent.mkdir(parents=True, exist_ok=True)
            paths[run].write_text(json.dumps(result))
    return {run: json.loads(paths[run].read_text()) for run in runs}


def first_difference(old: Result, new: Result) -> str | None:
    """A figure that only the new commit logs is no difference."""
    if len(old["figures"]) != len(new["figures"]):
        return f"{len(old['figures'])} lines of metrics became {len(new['figures'])}"
    for before, after in zip(old["figures"], new["figures"], strict=True):
        for name, value in before.items():
            if value != after.get(name):
                return f"{name} of step {before['step']} was {value}, and is {after.get(name)}"
    for name in sorted(old["weights"] | new["weights"]):
        if old["weights"].get(name) != new["weights"].get(name):
            return f"the tensor {name}"
    return None


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("new", nargs="?")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="the runs to compare")
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--cache", type=Path, default=REPOSITORY / "outputs/compare", help="where a commit's results are kept"
    )
    options, status = parser.parse_args(arguments), 0
    for ranks in options.ranks:
        old, new = (results_of(x, options.only, ranks, options.cache) for x in (options.old, options.new))
        print(f"{f'{ranks} rank(s)':16}CPU ms per step")
        for run in options.only:
            difference = first_difference(old[run], new[run])
            status |= difference is not None
            times = f"{1000 * old[run]['seconds']:6.1f} -> {1000 * new[run]['seconds']:5.1f}"
            print(f"{run:16}{times}  {f'DIFFERS: {difference}' if difference else 'the same'}", flush=True)
    return status


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2], sys.argv[3:])
    else:
        sys.exit(main(sys.argv[1:]))

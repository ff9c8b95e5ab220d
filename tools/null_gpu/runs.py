"""`tune run` of a shipped config on the null GPU, with what each rank counted."""

import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.null_gpu.environment import environment
from tools.null_gpu.inputs import write_chats, write_model
from tt_ext.config.loading import load_config
from tt_ext.config.schema import Config
from tt_ext.planner.known_models import KNOWN
from tt_ext.report.compression import last_stage
from tt_ext.stages.configs import asks_for_stages

_TUNE = Path(sys.executable).with_name("tune")
_SHORT_DOCUMENTS = 16  # in a pack
_ALLOCATOR_NOISE = 16 * 2**20  # A tensor may get a cached block that is up to 1 MiB too large.
_EXPECTED_WARNINGS = (
    "the run may write",  # The disk space depends only on the host.
    "The run ended worse",  # No loss is computed.
    "Every prompt of val_data",  # They are all one letter.
    "none of the student's first",  # No sample ever stops.
    "The KV cache does not fit",  # One prompt is as long as may be.
)


class RunFailed(Exception):
    pass


@dataclass(frozen=True)
class Rank:
    """The keys of the counters are those of `counters.totals`."""

    steps: list[dict[str, dict[str, int]]]  # the counters "before" and "after" each step
    end: dict[str, int]
    graph_breaks: list[str]
    recompiles: list[str]

    def in_each_step(self, name: str) -> list[int]:
        return [step["after"][name] - step["before"][name] for step in self.steps]

    def after_each_step(self, name: str) -> list[int]:
        return [step["after"][name] for step in self.steps]


@dataclass(frozen=True)
class Result:
    output: str
    ranks: list[Rank]
    metrics: list[dict[str, Any]]  # of each step, from metrics.jsonl; of several stages, the last one's
    pruning: dict[str, int] | None = None  # the counters at its end

    def problems(self) -> dict[str, str]:
        """What a healthy run never has, by kind. It takes four steps to tell."""
        assert len(self.metrics) >= 4
        found = {}
        # The first step compiles and tunes. The last includes the guard's check of the final weights.
        plain = [n for n, line in enumerate(self.metrics[:-1]) if n and not line.get("on_policy")]
        # The first step that samples compiles the sampler's layers.
        first_sampling = next((n for n, line in enumerate(self.metrics) if line.get("on_policy")), 0)
        for number, rank in enumerate(self.ranks):
            if rank.graph_breaks:
                found["graph breaks"] = "\n".join(rank.graph_breaks)
            compiles = rank.in_each_step("compiles")
            if any(count for n, count in enumerate(compiles) if n not in (0, first_sampling)):
                found["recompiles"] = "\n".join(
                    [f"graphs compiled in each step: {compiles}", *rank.recompiles]
                )
            if any((syncs := rank.in_each_step("host_syncs"))[n] != 1 for n in plain):
                found["host syncs"] = f"in each step: {syncs}"
            if (held := rank.after_each_step("allocated"))[-1] > held[1] + _ALLOCATOR_NOISE:
                found["leak"] = f"bytes held after each step: {held}"
            if rank.end["refused_calls"]:
                found["refused calls"] = f"a GPU would have refused {rank.end['refused_calls']} calls"
            if rank.end["devices_with_memory"] != 1 << number:
                found["another rank's GPU"] = f"rank {number} took memory on a GPU that is not its own"
        # A warning may mean a fallback to a slower kernel.
        if warnings := re.findall(
            rf"(?m)^.*Warning\b(?!: (?:{'|'.join(_EXPECTED_WARNINGS)})).*$", self.output
        ):
            found["warnings"] = "\n".join(warnings)
        return found


def with_inputs(
    folder: Path, name: str, overrides: Sequence[str] = (), uneven: bool = False, **fields: Any
) -> list[str]:
    """Writes the config's models and data, and returns all overrides.

    Args:
        uneven: later steps have packs of many lengths, which shows recompiles. Otherwise all steps are the largest.
        fields: change both models' config.json.
    """
    config = load_config(name, overrides)
    models = {"student": str(config.student), "teacher": str(config.teacher)}
    vocab_size = min(KNOWN[model]["vocab_size"] for model in models.values())
    sources = {
        role: write_model(folder / role, model, vocab_size, **fields) for role, model in models.items()
    }
    if config.prune.is_asked_for:
        del sources["student"]
    step, steps, ranks = _largest_step(config), config.max_steps or 1, config.sized_for.ranks
    # Packs go to the ranks in turn, so in sorted order each rank gets one long document.
    for_all_ranks = sorted(step * ranks, reverse=True)
    documents = step + _uneven_documents(config, steps * ranks) if uneven else for_all_ranks * steps
    sources["data"] = write_chats(folder / "data.jsonl", documents)
    sources["val_data"] = write_chats(folder / "val_data.jsonl", step)
    # Among weights that are all zero, `auto` would find every special token unlearned.
    fixed = ["model.train_tokens=null", "shuffle=False", "seed=0", f"output_dir={folder / 'output'}"]
    if "chat_template_kwargs" in config.tokenizer:
        fixed.append("~tokenizer.chat_template_kwargs")  # These models' template reads no variable.
    return [*overrides, *(f"{key}={path}" for key, path in sources.items()), *fixed]


def _largest_step(config: Config) -> list[tuple[int, int]]:
    """Full packs, nearly all supervised. A long prompt among many short ones makes the largest KV cache."""
    length, packs = config.tokenizer["max_seq_len"], config.batch_size * config.gradient_accumulation_steps
    lengths = [length, *[length // _SHORT_DOCUMENTS] * _SHORT_DOCUMENTS * (packs - 1)]
    if not config.on_policy.fraction:
        return [(1, total) for total in lengths]
    return [(max(total - config.on_policy.max_new_tokens, total // 2), total) for total in lengths]


def _uneven_documents(config: Config, steps: int) -> list[tuple[int, int]]:
    """One or two fit in a pack."""
    length, packs = config.tokenizer["max_seq_len"], config.batch_size * config.gradient_accumulation_steps
    draw = random.Random(0)
    return [(draw.randrange(200, 400), draw.randrange(length // 3, length)) for _ in range(2 * steps * packs)]


def train(
    folder: Path,
    scratch: Path,
    name: str,
    overrides: Sequence[str],
    *,
    gpu: str = "h100",
    ranks: int = 1,
    only_rank_0: bool = False,
    variables: Mapping[str, str] | None = None,
) -> Result:
    """The output and the ranks' records go into `folder`.

    Args:
        scratch: holds the driver and the compile caches. Runs that share it start faster.
        only_rank_0: simulates the other ranks, for runs whose ranks would not fit in one machine's memory.
    """
    processes = 1 if only_rank_0 else ranks
    given = os.environ | environment(scratch, gpu, processes) | {"NULL_GPU_RECORDS": str(folder)}
    if only_rank_0:
        given["NULL_GPU_RANKS"] = str(ranks)
    launcher = ["--standalone", f"--nproc_per_node={processes}"] if ranks > 1 else []
    recipe = "tt_ext/compress" if asks_for_stages(name, overrides) else "tt_ext/kd_distributed"
    command = [str(_TUNE), "run", *launcher, recipe, "--config", name, *overrides]
    with (log := folder / "output.txt").open("w") as stream:
        status = subprocess.call(
            command, cwd=folder, env=given | dict(variables or {}), stdout=stream, stderr=subprocess.STDOUT
        )
    files = [folder / f"rank_{rank}.json" for rank in range(processes)]
    if status or not all(file.exists() for file in files):
        raise RunFailed(f"The run ended with status {status}:\n{log.read_text()}")
    records = (json.loads(file.read_text()) for file in files)
    lines = map(json.loads, (last_stage(folder / "output") / "metrics.jsonl").read_text().splitlines())
    steps, pruning = [line for line in lines if "loss" in line], folder / "pruning.json"
    by_rank = [Rank(**x | {"steps": x["steps"][-len(steps) :]}) for x in records]
    return Result(
        log.read_text(), by_rank, steps, json.loads(pruning.read_text()) if pruning.exists() else None
    )

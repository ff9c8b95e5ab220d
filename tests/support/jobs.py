"""Each job is the name of a recipe, a config and overrides. Every rank runs them all, in order."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from support.models import build
from tt_ext.answers.evaluate import evaluate
from tt_ext.answers.generate import generate
from tt_ext.answers.tasks import run_tasks
from tt_ext.attention.candidates import BackendCandidate
from tt_ext.attention.selection import Choice
from tt_ext.config.loading import load_config
from tt_ext.config.schema import EvaluateConfig
from tt_ext.data.chat.tokenizer import hf_tokenizer
from tt_ext.errors import UserError
from tt_ext.models.interface import LoadOptions
from tt_ext.report import charts
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import join_world
from tt_ext.training import distill
from tt_ext.training.cache_teacher import cache_teacher


def expect_stop(config, overrides):
    try:
        distill(config, overrides)
    except UserError as error:
        logger.info(f"Stopped: {error}")


def with_unlike_attention(config, overrides):
    own = Choice(BackendCandidate("sdpa", f"the back end of GPU {os.environ['RANK']}"), "it differs")
    with mock.patch("tt_ext.training.setup.choose", return_value=own):
        distill(config, overrides)


def with_cudas_copy(config, overrides):
    """On CUDA, `_foreach_copy_` takes half-precision values through fp32, so every NaN becomes 0x7FFF."""
    exact_copy, rewritten = torch._foreach_copy_, (torch.bfloat16, torch.float16)

    def copy(targets, sources):
        exact_copy(targets, sources)
        for target in targets:
            if target.dtype in rewritten:
                target.view(torch.int16)[target.isnan()] = 0x7FFF

    with mock.patch.object(torch, "_foreach_copy_", copy):
        distill(config, overrides)


def score_tasks(source, entries, output):
    """With a sharded QLoRA student. Each rank writes what it got."""
    with join_world("cpu") as world:
        model = build(source, None, lora_rank=4, quantize="int8")
        model.load(LoadOptions(world, sharding=world.mesh and Sharding(world.mesh)))
        config, mode = EvaluateConfig(tasks=entries), ExecutionMode(compile=False)
        scores = run_tasks(config, model, hf_tokenizer(str(source)), world, mode, batch_size=3)
        Path(f"{output}_{world.rank}.json").write_text(json.dumps(scores))


def crash_on_rank_1():
    if os.environ["RANK"] == "1":
        os._exit(1)


RECIPES = {
    "crash": crash_on_rank_1,
    "cudas_copy": with_cudas_copy,
    "tasks": score_tasks,
    "unlike": with_unlike_attention,
    "distill": distill,
    "expect_stop": expect_stop,
    "cache": lambda *given: cache_teacher(load_config(*given)),
    "generate": lambda *given: generate(load_config(*given)),
    "evaluate": lambda *given: evaluate(load_config(*given)),
}

if __name__ == "__main__":
    charts.CHARTS = ()
    file = Path(sys.argv[1])
    with join_world("cpu") as world:
        for name, (recipe, *arguments) in json.loads(file.read_text()).items():
            file.with_name(f"{name}.started").touch()
            RECIPES[recipe](*arguments)
            world.barrier()  # A job is done only if every rank has finished it.
            file.with_name(f"{name}.done").touch()

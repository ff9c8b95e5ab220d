"""For test_sampling.py, on the null GPU: samples from each student FOLDER, and prints what that launched."""

import json
import sys

import numpy as np
import torch

from tools.null_gpu import counters
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.generation.interface import Request, SamplingParams, complete_all
from tt_ext.generation.local import local_generator
from tt_ext.models.build import build_model
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.device import choose_dtypes, gpu_info
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.world import World

PROMPTS, PROMPT_TOKENS = 64, 500
WORLD = World(torch.device("cuda", 0))


def sample(generator, count, length, new_tokens, shared=0):
    prompts = np.random.RandomState(length).randint(400, size=(count, length))
    prompts[:, :shared] = 0
    before = counters.totals()
    complete_all(generator, [Request(prompt, new_tokens) for prompt in prompts], SamplingParams())
    after = counters.totals()
    return {key: after[key] - before[key] for key in after} | {"graph_nodes": after["graph_nodes"]}


def count(folder):
    gpu = gpu_info(WORLD.device)
    config, (dtype, _, precision) = (
        load_config("h100_8B_to_3B", [f"student={folder}"]),
        choose_dtypes(None, gpu),
    )
    model = build_model(model_config(config), dtype)
    model.prepare(LoadOptions(WORLD))
    with WORLD.device:
        model.allocate()
    generator = local_generator(model, WORLD, ExecutionMode(config.compile, precision=precision), PROMPTS)
    return {
        "first": sample(generator, PROMPTS, 40, 4),  # It compiles, and runs the self-checks.
        "prefill": sample(generator, PROMPTS, PROMPT_TOKENS, 1),
        "decode": sample(generator, PROMPTS, PROMPT_TOKENS, 20),
        "few": sample(generator, 3, 17, 4, shared=9),
    }


with captured_logs() as logs:
    found = [count(folder) for folder in sys.argv[1:]]
print(json.dumps([found, [record.getMessage() for record in logs if record.levelname == "WARNING"]]))

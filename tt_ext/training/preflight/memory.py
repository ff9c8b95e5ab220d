"""Asks the planner for a memory estimate before a run loads, and for advice if it runs out of memory."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tt_ext.checkpoint.emergency_save import is_out_of_memory
from tt_ext.config.loading import values_of
from tt_ext.config.schema import Config
from tt_ext.distributed.world import World
from tt_ext.errors import UserError, first_line
from tt_ext.utils.device import gpu_info
from tt_ext.utils.logging import logger

_PLANNER_SECONDS = 120  # The GPUs wait meanwhile, and a recurrent model can take far longer to simulate.


def report_memory(config: Config, world: World) -> None:
    """Only warns if the run does not fit, since the estimate ignores what compile and offloading save."""
    if gpu_info(world.device) and (plan := world.on_main(lambda: _ask(config, world, overflowed=False))):
        if plan["fits"]:
            logger.info(f"Memory: {plan['verdict']}")
        else:
            logger.warning(f"{plan['verdict']} {plan['hint']}")


@contextmanager
def advising_on_overflow(config: Config, world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        with world.watchdog.paused():
            plan = _ask(config, world, overflowed=True)
        hint = plan["hint"] if plan else "Lower batch_size or tokenizer.max_seq_len."
        raise UserError(
            f"Rank {world.rank} ran out of memory ({'. '.join(first_line(error).split('. ')[:2])}).\n{hint}\n"
            "Add resume_from_checkpoint=True to go on in the same output_dir; that needs the same max_seq_len."
        ) from error


def _ask(config: Config, world: World, overflowed: bool) -> dict[str, Any] | None:
    gpu = gpu_info(world.device)
    request = {"config": values_of(config), "gpu": gpu and dataclasses.asdict(gpu), "ranks": world.size}
    alone = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    try:
        result = subprocess.run(
            [sys.executable, "-m", "tt_ext.commands.plan.for_recipe"],
            input=json.dumps(request | {"overflowed": overflowed}),
            env=alone | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            check=True,
            timeout=_PLANNER_SECONDS,
        )
        answer = json.loads(result.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        answer = {"error": f"The planner ended with status {error.returncode}. `tt-ext plan` shows why."}
    except subprocess.TimeoutExpired:
        answer = {"error": f"The planner took over {_PLANNER_SECONDS} s. `tt-ext plan` has no time limit."}
    if "error" in answer:
        logger.info(f"Memory: no estimate. {answer['error']}")
        return None
    return answer

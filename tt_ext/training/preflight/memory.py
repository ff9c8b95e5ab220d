"""Asks the planner how to lay out the weights before a run loads, and for advice if it runs out of memory."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import psutil

from tt_ext.checkpoint.state import is_out_of_memory
from tt_ext.config.blocks import ShardingConfig, sharding_config
from tt_ext.config.loading import values_of
from tt_ext.config.schema import Config
from tt_ext.errors import UserError, first_line
from tt_ext.models.interface import CausalLM
from tt_ext.runtime.device import GpuInfo, gpu_info
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import Sharding, describe
from tt_ext.runtime.world import World

_ADVICE_SECONDS = 180  # The run has failed by then, and its GPUs are still paid for.
# Where the planner is not asked, weights are replicated if they take at most this share of a rank's memory.
_SMALL_WEIGHTS = 1 / 3


class MemoryPlan(NamedTuple):
    """Values for `frozen_weights` and `fsdp_shard_size`."""

    frozen_weights: Literal["replicate", "shard"]
    shard_size: int


def open_layouts(config: ShardingConfig, ranks: int, ranks_per_node: int) -> list[MemoryPlan]:
    """What the config leaves open, from the least communication to the least memory."""
    placements: list[Literal["replicate", "shard"]]
    if config.frozen_weights == "auto":
        placements = ["shard"] if config.fsdp_cpu_offload else ["replicate", "shard"]
    else:
        placements = [config.frozen_weights]
    shard_sizes = (
        [ranks_per_node, ranks] if ranks_per_node < ranks and ranks % ranks_per_node == 0 else [ranks]
    )
    if config.fsdp_shard_size:
        shard_sizes = [config.fsdp_shard_size]
    return [MemoryPlan(placement, size) for placement in placements for size in shard_sizes]


def plan_memory(config: Config, world: World) -> MemoryPlan | None:
    """The same plan on every rank, made for the smallest GPU. None on the CPU and on one rank, which need none."""
    check_sharding_keys(keys := sharding_config(config), world.size)
    if world.size == 1 or (own_gpu := gpu_info(world.device)) is None:
        return None
    gpu, ranks_per_node = min(world.gather(own_gpu), key=lambda gpu: gpu.memory), world.ranks_per_node()
    layouts = open_layouts(keys, world.size, ranks_per_node)
    if len(layouts) == 1:
        return layouts[0]
    logger.info(
        "Memory: simulating a step to choose the layout. Set frozen_weights and fsdp_shard_size to skip this."
    )
    with world.watchdog.paused():
        answer = world.on_main(lambda: _ask(config, gpu, world.size, ranks_per_node, overflowed=False))
    return layouts[-1] if answer is None else MemoryPlan(**answer)


def check_will_fit(config: Config, gpu: GpuInfo, ranks: int, ranks_per_node: int) -> None:
    """For a run that starts only after hours of other work. One that may fit without headroom gets its chance."""
    plan = _ask(config, gpu, ranks, ranks_per_node, overflowed=False, checks_fit=True)
    if plan is None or plan["fits"]:
        return
    offloads = config.fsdp_cpu_offload or config.enable_activation_offloading
    if plan["peak"] > gpu.memory and not offloads:
        raise UserError(f"{plan['verdict']}\n{plan['hint']}")
    logger.warning(f"it may run out of memory. {plan['verdict']}\n{plan['hint']}")


def check_sharding_keys(config: ShardingConfig, ranks: int) -> None:
    if config.frozen_weights == "replicate" and config.fsdp_cpu_offload:
        raise UserError(
            "frozen_weights=replicate keeps the frozen weights on each GPU, but fsdp_cpu_offload=True moves them "
            "to the CPU. Remove one of the two."
        )
    if ranks > 1 and config.fsdp_shard_size and ranks % config.fsdp_shard_size:
        raise UserError(
            f"fsdp_shard_size is {config.fsdp_shard_size}, which does not divide the {ranks} ranks. "
            "Use a number that does, such as the GPUs of one node, or null."
        )


def choose_sharding(
    config: ShardingConfig,
    world: World,
    gpu: GpuInfo | None,
    models: Iterable[CausalLM],
    plan: MemoryPlan | None,
) -> Sharding | None:
    """The config's keys override the plan. This is a collective, and every rank gets the same answer."""
    if world.mesh is None:
        return None
    check_sharding_keys(config, world.size)
    if world.size == 1:
        # Sharding over one rank saves nothing, and copies each layer's weights for every pass.
        plan = MemoryPlan("replicate", shard_size=1)
    elif plan is None:
        are_small = config.frozen_weights == "auto" and _are_small(models, world, gpu)
        plan = MemoryPlan("replicate" if are_small else "shard", world.size)
    replicates = config.frozen_weights == "replicate" or (
        config.frozen_weights == "auto" and plan.frozen_weights == "replicate" and not config.fsdp_cpu_offload
    )
    shard_size = min(config.fsdp_shard_size or plan.shard_size, world.size)
    if world.size > 1:
        logger.info(describe(replicates, shard_size, world.size))
    return Sharding(world.mesh_for(shard_size), replicates)


def _are_small(models: Iterable[CausalLM], world: World, gpu: GpuInfo | None) -> bool:
    """For the CPU, and for commands that do not train. A weight that will be quantized counts in full."""
    weight_bytes = sum(p.numel() * p.element_size() for model in models for p in model.module.parameters())
    memory = gpu.memory if gpu else psutil.virtual_memory().total // world.local_size
    return world.sum_counts([int(weight_bytes > _SMALL_WEIGHTS * memory)]) == [0]


@contextmanager
def advising_on_overflow(config: Config, world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        with world.watchdog.paused():
            node_size = min(world.local_size, world.size)
            plan = _ask(config, gpu_info(world.device), world.size, node_size, overflowed=True)
        hint = plan["hint"] if plan else "Lower batch_size or tokenizer.max_seq_len."
        raise UserError(
            f"Rank {world.rank} ran out of memory ({'. '.join(first_line(error).split('. ')[:2])}).\n{hint}\n"
            "Add resume_from_checkpoint=True to go on in the same output_dir; that needs the same max_seq_len."
        ) from error


def _ask(
    config: Config,
    gpu: GpuInfo | None,
    ranks: int,
    ranks_per_node: int,
    overflowed: bool,
    checks_fit: bool = False,
) -> dict[str, Any] | None:
    request: dict[str, Any] = {"config": values_of(config), "gpu": gpu and dataclasses.asdict(gpu)}
    request |= {"ranks": ranks, "ranks_per_node": ranks_per_node}
    alone = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    try:
        result = subprocess.run(
            [sys.executable, "-m", "tt_ext.planner.for_recipe"],
            input=json.dumps(request | {"overflowed": overflowed, "checks_fit": checks_fit}),
            env=alone | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            check=True,
            # A limit on the choice of a layout would make that depend on how fast the host is.
            timeout=_ADVICE_SECONDS if overflowed else None,
        )
        answer = json.loads(result.stdout.splitlines()[-1])
    except subprocess.CalledProcessError as error:
        answer = {"error": f"The planner ended with status {error.returncode}. `tt-ext plan` shows why."}
    except subprocess.TimeoutExpired:
        answer = {"error": f"The planner took over {_ADVICE_SECONDS} s. `tt-ext plan` has no time limit."}
    except (OSError, IndexError, json.JSONDecodeError) as error:
        answer = {"error": f"The planner gave no answer ({first_line(error)})."}
    if "error" in answer:
        logger.info(f"Memory: no estimate. {answer['error']}")
        return None
    return answer

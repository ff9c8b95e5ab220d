"""The planner's choice of a layout, its estimate of the speed, and what a run does without its answer."""

import dataclasses
import json
import subprocess

import pytest
import torch
from support.runs import CONFIG

from tt_ext.commands.plan import for_recipe, simulation
from tt_ext.commands.plan.hardware import GIB, Hardware, listed_gpu
from tt_ext.compat.fake_run import fake_mesh
from tt_ext.config.loading import load_config
from tt_ext.distributed.world import World, pick_device
from tt_ext.errors import UserError
from tt_ext.training.preflight import memory

CPU = torch.device("cpu")


@pytest.fixture
def config(toys, tmp_path):
    return lambda *overrides: load_config(
        CONFIG, toys.settings(tmp_path, "tokenizer.max_seq_len=8", *overrides)
    )


@pytest.mark.parametrize(
    ("overrides", "gib", "expected"),
    [
        ((), 80, ("replicate", 8)),
        ((), 40, ("replicate", 16)),
        ((), 30, ("shard", 8)),
        ((), 5, ("shard", 16)),
        (("frozen_weights=shard",), 80, ("shard", 8)),
        (("fsdp_cpu_offload=True",), 80, ("shard", 8)),
        (("frozen_weights=replicate", "fsdp_shard_size=4"), 5, ("replicate", 4)),
    ],
)
def test_the_layout_with_the_least_communication_that_fits(config, monkeypatch, overrides, gib, expected):
    def with_known_peak(config, _hardware):
        peak = (20 if config.frozen_weights == "replicate" else 5) + 160 // config.fsdp_shard_size
        return simulation.Footprint({}, peak * GIB, 0, 0, config.frozen_weights, config.fsdp_shard_size)

    monkeypatch.setattr(simulation, "_simulate", with_known_peak)
    found = simulation.simulate(config(*overrides), Hardware(listed_gpu(f"{gib}GiB"), 16))
    assert (found.frozen_weights, found.fsdp_shard_size) == expected


def test_the_planners_answer_lays_out_the_run(config, monkeypatch):
    """The two ends of the subprocess's JSON, with a real simulation of HSDP between them."""

    def planner(_command, input, **_options):
        return subprocess.CompletedProcess([], 0, json.dumps(for_recipe.answer(json.loads(input))))

    monkeypatch.setattr(subprocess, "run", planner)
    plan = memory._ask(config(), listed_gpu("h100"), 4, 2, overflowed=False)
    assert (plan["frozen_weights"], plan["fsdp_shard_size"]) == ("replicate", 2)
    sharded = simulation.simulate(config("frozen_weights=shard"), Hardware(listed_gpu("h100"), 4))
    assert plan["parts"]["teacher"] == pytest.approx(4 * sharded.parts["teacher"], rel=0.02)


@pytest.mark.parametrize(
    "failure", [subprocess.TimeoutExpired("", 1), subprocess.CalledProcessError(1, ""), OSError("no fork")]
)
def test_a_planner_that_fails_means_sharding_over_all_ranks(config, monkeypatch, failure):
    def planner(*_args, **_options):
        raise failure

    monkeypatch.setattr(subprocess, "run", planner)
    monkeypatch.setattr(memory, "gpu_info", lambda _: listed_gpu("h100"))
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(World, "on_main", lambda _, work: work())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with fake_mesh(4) as mesh:
        world = World(CPU, size=4, mesh=mesh)
        plan = memory.plan_memory(config(), world)
        sharding = memory.choose_sharding(config(), world, listed_gpu("h100"), [], plan)
        assert (sharding.replicates_frozen, sharding.shard_size) == (False, 4)
        assert memory.choose_sharding(
            config("frozen_weights=replicate"), world, None, [], plan
        ).replicates_frozen


def test_the_plan_is_for_the_smallest_gpu_and_nodes_of_unlike_size_are_not_grouped(config, monkeypatch):
    asked, h100 = [], listed_gpu("h100")
    small = dataclasses.replace(h100, memory=GIB)
    monkeypatch.setattr(memory, "_ask", lambda _, *hardware, overflowed: asked.append(hardware))
    monkeypatch.setattr(memory, "gpu_info", lambda _: h100)
    monkeypatch.setattr(World, "gather", lambda _, value: [value, small if value is h100 else 4])
    monkeypatch.setattr(World, "on_main", lambda _, work: work())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    memory.plan_memory(config(), World(CPU, size=6))
    assert asked == [(small, 6, 6)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["fsdp_shard_size=3"], "does not divide the 4 ranks"),
        (["frozen_weights=replicate", "fsdp_cpu_offload=True"], "Remove one of the two"),
    ],
)
def test_keys_that_cannot_hold_are_refused(config, overrides, message):
    with pytest.raises(UserError, match=message):
        memory.plan_memory(config(*overrides), World(CPU, size=4))


def test_a_model_number_is_not_taken_for_a_memory_size():
    with pytest.raises(UserError, match="rtx4090"):
        listed_gpu("4090")


@pytest.mark.parametrize("device", ["cuda", None])
def test_a_driver_that_is_too_old_is_named(monkeypatch, device):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12080). Please update")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UserError, match=r"driver is too old for this torch: it supports CUDA up to 12\.8"):
        pick_device(device)

"""The planner's choice of a layout, and what a run does without its answer."""

import dataclasses
import json
import subprocess

import pytest
import torch
from support.runs import CONFIG

from tt_ext.config.loading import load_config
from tt_ext.errors import UserError
from tt_ext.planner import for_recipe, simulation
from tt_ext.planner.hardware import GIB, Hardware, listed_gpu
from tt_ext.runtime.fake_run import fake_mesh
from tt_ext.runtime.world import World, pick_device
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
    def with_known_peak(config, *_):
        peak = (20 if config.frozen_weights == "replicate" else 5) + 160 // config.fsdp_shard_size
        return simulation.Footprint({}, peak * GIB, 0, 0, config.frozen_weights, config.fsdp_shard_size)

    monkeypatch.setattr(simulation, "_simulate", with_known_peak)
    found = simulation.simulate(config(*overrides), Hardware(listed_gpu(f"{gib}GiB"), 16))
    assert (found.frozen_weights, found.fsdp_shard_size) == expected


def test_a_layout_that_starves_the_sampler_is_passed_over(config, monkeypatch):
    def with_known_cache(config, *_):
        tokens = 80 if config.frozen_weights == "replicate" else 800
        return simulation.Footprint({}, GIB, 0, 0, config.frozen_weights, config.fsdp_shard_size, tokens)

    monkeypatch.setattr(simulation, "_simulate", with_known_cache)
    for samples, expected in ((10, "replicate"), (11, "shard")):
        settings = config("on_policy.fraction=1", f"on_policy.batch_size={samples}")
        assert simulation.simulate(settings, Hardware(listed_gpu("h100"), 8)).frozen_weights == expected


@pytest.fixture
def on_h100s(monkeypatch):
    """Rank 0 of a job on nodes of two H100s."""
    monkeypatch.setattr(memory, "gpu_info", lambda _: listed_gpu("h100"))
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(World, "on_main", lambda _, work: work())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")


@pytest.fixture
def planner_in_this_process(monkeypatch):
    """The two ends of the subprocess's JSON, with a real simulation between them."""

    def planner(_command, input, timeout, **_options):
        assert timeout is None
        return subprocess.CompletedProcess([], 0, json.dumps(for_recipe.answer(json.loads(input))))

    monkeypatch.setattr(subprocess, "run", planner)


@pytest.mark.slow
def test_the_planners_answer_lays_out_the_run(config, on_h100s, planner_in_this_process):
    assert memory.plan_memory(config(), World(CPU, size=4)) == ("replicate", 2)
    replicated, sharded = (
        simulation.simulate(config(f"frozen_weights={placement}"), Hardware(listed_gpu("h100"), 4))
        for placement in ("auto", "shard")
    )
    assert replicated.parts["teacher"] == pytest.approx(4 * sharded.parts["teacher"], rel=0.02)


def test_a_step_with_too_many_operators_is_sharded_on_any_host(
    config, on_h100s, planner_in_this_process, monkeypatch
):
    monkeypatch.setattr(for_recipe, "_MAX_OPERATORS", 300)
    assert memory.plan_memory(config(), World(CPU, size=4)) == ("shard", 4)


@pytest.mark.parametrize(
    ("ranks", "overrides", "expected"),
    [
        (1, [], None),
        (2, ["frozen_weights=replicate"], ("replicate", 2)),
        (2, ["fsdp_cpu_offload=True"], ("shard", 2)),
        (4, ["frozen_weights=shard", "fsdp_shard_size=2"], ("shard", 2)),
    ],
)
def test_a_run_with_nothing_to_choose_starts_no_planner(
    config, on_h100s, monkeypatch, ranks, overrides, expected
):
    settings = config(*overrides)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("The planner was started."))
    assert memory.plan_memory(settings, World(CPU, size=ranks)) == expected


@pytest.mark.parametrize("failure", [subprocess.CalledProcessError(1, ""), OSError("no fork")])
def test_a_planner_that_fails_means_sharding_over_all_ranks(config, on_h100s, monkeypatch, failure):
    def planner(*_args, **_options):
        raise failure

    monkeypatch.setattr(subprocess, "run", planner)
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

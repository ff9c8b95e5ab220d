"""What must hold before a decode step is captured on a GPU, as far as a CPU can show it."""

import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tt_ext.generation.cuda_graphs import CudaGraphBackend
from tt_ext.runtime.torch_internals import without_fsdp_hooks


def test_fsdps_hooks_are_off_only_inside_and_other_hooks_stay():
    def runs_fsdp():
        with torch.no_grad(), torch.profiler.profile() as profiler:
            model(torch.ones(1, 4))
        return any(event.name.startswith("FSDP::") for event in profiler.events())

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, mesh, calls = (
            nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
            init_device_mesh("cpu", (1,)),
            [],
        )
        for unit in (model[0], model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=False)
        model[0].register_forward_hook(lambda *_: calls.append(1))
        assert runs_fsdp()
        with without_fsdp_hooks(model):
            assert not runs_fsdp()
        assert runs_fsdp() and len(calls) == 3
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("in_own_thread", [True, False])
def test_only_a_wait_of_the_step_itself_rules_out_graphs(monkeypatch, in_own_thread):
    modes = []
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def wait():
        warnings.warn("called a synchronizing CUDA operation (Triggered internally)", stacklevel=1)

    def step():
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
        thread = threading.Thread(target=wait)
        thread.start()
        thread.join()
        if in_own_thread:
            wait()

    assert CudaGraphBackend(torch.device("cuda", 0)).waits_for_device(step) == in_own_thread
    assert modes == ["warn", 0]

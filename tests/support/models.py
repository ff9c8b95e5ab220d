"""Single models, built without a run."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tt_ext.config.blocks import ModelConfig
from tt_ext.data.batch import Batch
from tt_ext.data.samples import document
from tt_ext.models.build import build_model
from tt_ext.models.interface import forward
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World

BACKBONES = ("torchtune", "transformers")
CPU = World(torch.device("cpu"))
TOKENS = list(range(5, 17))


def build(source, backbone, dtype=torch.float32, role="student", compile=False, **arguments):
    package, key = ("models", "model") if role == "student" else ("teacher", "teacher_model")
    block = {"_component_": f"tt_ext.{package}.from_pretrained", "source": str(source), **arguments}
    config = ModelConfig(role=role, key=key, component=block, backbone=backbone, compile=compile)
    return build_model(config, dtype, frozen=role == "teacher")


def states_of(model):
    """For each of TOKENS but the last."""
    batch = Batch.of([document(TOKENS, [False] + [True] * (len(TOKENS) - 1))], CPU.device)
    return forward(model, batch, ExecutionMode(compile=model.config.compile))


def logits_of(model):
    return states_of(model).logits()


@contextmanager
def one_rank_sharding():
    """FSDP2 runs all of its hooks and casts on one rank too, and that needs no launch."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Sharding(init_device_mesh("cpu", (1,)))
    finally:
        dist.destroy_process_group()

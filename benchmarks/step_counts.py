"""What one step of h100_8B_to_3B does, counted on fake tensors and fake ranks. It needs no GPU.

python -m benchmarks.step_counts [--layers N] [key=value ...]
"""

import argparse
import dataclasses
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import headline
from tt_ext.attention.candidates import BackendCandidate
from tt_ext.attention.varlen import VarlenAttention
from tt_ext.config.loading import load_config
from tt_ext.data.batch import Batch
from tt_ext.losses.components import Objectives
from tt_ext.models.interface import forward
from tt_ext.planner.hardware import listed_gpu
from tt_ext.planner.simulation import run_on_meta
from tt_ext.planner.stand_ins import as_on_gpu
from tt_ext.runtime.console import table
from tt_ext.runtime.fake_run import fake_mesh
from tt_ext.runtime.logging import captured_logs
from tt_ext.runtime.world import World

_CPU = torch.device("cpu")
# Each collective's name, and the position of the argument that has its unsharded size.
_COLLECTIVES = {
    "_allgather_base_": ("all-gather", 0),
    "_reduce_scatter_base_": ("reduce-scatter", 1),
    "allreduce_": ("all-reduce", 0),
}
# Operations that only move values. Casts are left out, since compile fuses them into their neighbours, and so
# are FSDP2's copies into and out of its buffers, which follow the collectives' bytes.
_COPIES = {"clone", "cat", "stack", "constant_pad_nd", "index_select", "index", "repeat_interleave"}
_COPIES_INTO = {"copy_", "_foreach_copy_"}


class _Counting(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.is_in_attention = counts, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented  # A DTensor comes back here as its shard.
        name = func._overloadpacket.__name__
        if name == "_local_scalar_dense" and isinstance(args[0], FakeTensor) and args[0].constant is None:
            self.counts["host syncs"] += 1
            return 1
        result = func(*args, **kwargs or {})
        if func.namespace == "c10d":
            label, position = _COLLECTIVES[name]
            self.counts.update({f"{label} calls": 1, f"{label} bytes": _bytes(args[position])})
        elif name in _COPIES | _COPIES_INTO:
            size = _bytes(result if name in _COPIES else args[0])
            self.counts.update(
                {"copied bytes": size, "of them in attention's forward": size * self.is_in_attention}
            )
        return result


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tree_leaves(tensors))


@contextmanager
def _fake_run(config, ranks):
    """The run as an H100 would have it, with varlen attention. Only the Triton loss is replaced."""
    with captured_logs(), fake_mesh(ranks) as mesh:
        run = run_on_meta(config, World(_CPU, size=ranks, mesh=mesh), listed_gpu("h100"))
        with FakeTensorMode(allow_non_fake_inputs=True):
            for model in run.models.values():
                model.allocate()
                model.attention = BackendCandidate("varlen", "varlen").backend(run.compute_dtype)
            yield dataclasses.replace(run, objectives=Objectives(*map(as_on_gpu, run.objectives)))


def count_step(config, ranks):
    """Rank 0's counts for one eager step. A fake tensor has no values, so a read that is not counted fails."""
    counts = Counter()
    counting, attend = _Counting(counts), VarlenAttention.attend

    def read(tensor):
        counts["host syncs"] += 1
        return [1.0] * len(tensor)

    def sum_counts(world, values):
        counts["gloo all-reduce calls"] += world.size > 1
        return [value * world.size for value in values]

    def counted_attend(*args, **kwargs):
        with mock.patch.object(counting, "is_in_attention", True):
            return attend(*args, **kwargs)

    packs = headline.random_packs(config, ranks * config.batch_size * config.gradient_accumulation_steps)
    with (
        mock.patch.object(World, "sum_counts", sum_counts),
        _fake_run(dataclasses.replace(config, compile=False), ranks) as run,
        mock.patch.object(FakeTensor, "tolist", read),
        mock.patch.object(VarlenAttention, "attend", counted_attend),
        closing(headline.training_steps(run, packs)) as steps,
        counting,
    ):
        step, _ = next(steps)
    return {**counts, "model FLOPs": step.local_flops}


def count_graphs(config, ranks):
    """How many compiled graphs run in a forward pass, for each layer of the teacher and the student."""
    calls = []

    def backend(graph, _examples):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    compile_with = torch.compile
    torch._dynamo.reset()
    with (
        mock.patch.object(
            torch, "compile", lambda f, **options: compile_with(f, **options | {"backend": backend})
        ),
        _fake_run(config, ranks) as run,
    ):
        batch = Batch.of(headline.random_packs(config, 1)[0], _CPU)
        run.teachers.segments(batch, run.mode)
        forward(run.student, batch, run.mode)
    torch._dynamo.reset()
    return len(calls) / sum(len(model.blocks()) for model in run.models.values())


def _shown(name, value):
    if name.endswith(("bytes", "forward")):
        return f"{value / 1e9:,.2f} GB"
    return f"{value / 1e12:,.0f} T" if name.endswith("FLOPs") else f"{value:g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="of each model; default: all")
    parser.add_argument("overrides", nargs="*", help="such as gradient_accumulation_steps=8")
    arguments = parser.parse_args()
    layouts = {"1 rank": (1, "auto"), "8, replicate": (8, "replicate"), "8, shard": (8, "shard")}
    columns = {}
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
        overrides = [*headline.model_overrides(Path(scratch), **sizes), *arguments.overrides]
        for label, (ranks, placement) in layouts.items():
            config = load_config(headline.CONFIG, [*overrides, f"frozen_weights={placement}"])
            columns[label] = {"graphs a layer": count_graphs(config, ranks), **count_step(config, ranks)}
    names = dict.fromkeys(name for counts in reversed(columns.values()) for name in counts)
    rows = [(name, *(_shown(name, counts.get(name, 0)) for counts in columns.values())) for name in names]
    print(table(("a step, on rank 0", *columns), rows))


if __name__ == "__main__":
    main()

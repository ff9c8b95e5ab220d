"""A stand-in for CUDA graphs on the CPU. As a real graph does, it replays the recorded operations and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tt_ext.generation.cuda_graphs import GraphedSteps
from tt_ext.generation.local import LocalGenerator, local_generator
from tt_ext.runtime.execution_mode import ExecutionMode

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    @property
    def syncs(self):
        """The operations that make the host wait for a GPU."""
        return [str(func) for func, args, _, _ in self.calls if _syncs(func, args)]

    @property
    def shapes(self):
        return [
            (str(func), [x.shape for x in tree_leaves((args, result)) if torch.is_tensor(x)])
            for func, args, _, result in self.calls
        ]


def _syncs(func, args):
    if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_copy_from_host = func is aten.lift_fresh.default
    return is_copy_from_host or bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
    )


class RecordedGraphs:
    """A `GraphBackend`."""

    def __init__(self):
        self.captures = self.replays = 0

    def waits_for_device(self, step):
        with Recorder() as recorder:
            step()
        return bool(recorder.syncs)

    def capture(self, step):
        with Recorder() as recorder:
            output = step()
        self.captures += 1

        def replay():
            self.replays += 1
            new = {}

            def latest(x):
                return new.get(id(x), x)

            for func, args, kwargs, result in recorder.calls:
                args, kwargs = tree_map_only(torch.Tensor, latest, (args, kwargs))
                new |= zip(map(id, tree_leaves(result)), tree_leaves(func(*args, **kwargs)), strict=True)
            return new[id(output)]

        return replay

    def release(self):
        pass


def graphed(model, world, batch_size):
    if world.device.type == "cuda":
        return local_generator(model, world, ExecutionMode(), batch_size)
    return LocalGenerator(
        model, world, ExecutionMode(), batch_size, True, GraphedSteps(RecordedGraphs(), "toy")
    )

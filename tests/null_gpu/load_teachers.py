"""For test_loading.py, on the null GPU: loads each FOLDER:SCHEME, and prints what that took."""

import json
import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tools.null_gpu import counters
from tt_ext.config.blocks import model_config
from tt_ext.config.loading import load_config
from tt_ext.models.build import build_model
from tt_ext.models.hf.root import TransformersRoot
from tt_ext.models.interface import LoadOptions
from tt_ext.runtime.world import World


class HostWork(TorchDispatchMode):
    """Notes each operation that reads a large tensor on the CPU, but for sending its bytes as they are."""

    def __init__(self):
        super().__init__()
        self.operations, self.sent = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        on_host = [x for x in tree_leaves(args) if torch.is_tensor(x) and x.is_cpu and x.numel() > 2**16]
        # safetensors maps a file with `set_`.
        if on_host and not func.is_view and func.overloadpacket is not torch.ops.aten.set_:
            if func is torch.ops.aten._to_copy.default and result.is_cuda and result.dtype == args[0].dtype:
                self.sent += result.nbytes
            else:
                self.operations.add(str(func))
        return result


TransformersRoot.probe = lambda *_: None  # It follows the load, and runs the model.
found = []
for argument in sys.argv[1:]:
    folder, _, scheme = argument.rpartition(":")
    config = load_config("h100_8B_to_3B", [f"teacher={folder}", f"teacher_model.quantize={scheme}"])
    model = build_model(model_config(config, "teacher"), torch.bfloat16, frozen=True)
    torch.cuda.reset_peak_memory_stats()
    before = counters.totals()
    with HostWork() as host:
        model.load(LoadOptions(World(torch.device("cuda", 0))))
    after = counters.totals()
    found.append(
        {
            "backbone": model.backbone.name,
            "host operations": sorted(host.operations),
            "bytes sent": host.sent,
            "tensors": len(model.weights.shapes),
            "host syncs": after["host_syncs"] - before["host_syncs"],
            "temporary bytes": after["peak"] - after["allocated"],
        }
    )
print(json.dumps(found))

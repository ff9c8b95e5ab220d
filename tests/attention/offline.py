"""Compiles flex attention for capability 8.6, for test_tiles.py. It patches torch, so it runs as a script."""

import json
import os

import torch
from support.attention_cases import dense
from triton.runtime.errors import OutOfResources

from tools import offline_flex, tile_table
from tt_ext.attention import candidates, flex, kernel_options, selection
from tt_ext.attention.packed import DocumentBounds
from tt_ext.config.schema import AttentionConfig
from tt_ext.planner.hardware import listed_gpu

GPU = listed_gpu("a6000")
OVERSIZED = {"BLOCK_M1": 64, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 64, "num_stages": 3}


def shared_bytes(graphs, options, to_machine_code=False):
    return {
        direction: offline_flex.compile_for(graph, GPU.capability, options, to_machine_code).shared_bytes
        for direction, graph in graphs.items()
    }


def trace_tt_ext_kernel(head_dim):
    mask = DocumentBounds([300, 600]).block_tables(None)
    inputs = [torch.zeros(1, n, 900, head_dim, dtype=torch.bfloat16, requires_grad=True) for n in (8, 2, 2)]
    return offline_flex.trace(lambda q, k, v: flex.kernel(q, k, v, mask, {}), inputs)


class Launcher:
    """Attends on the CPU, but refuses as Triton's launcher would if the real kernel is too large."""

    def __init__(self, lengths, options, **_):
        self.lengths, self.sizes = lengths, shared_bytes(graphs, options)

    def attend(self, q, k, v, *_):
        def launch(direction):
            if self.sizes[direction] >= GPU.shared_memory:
                raise OutOfResources(self.sizes[direction], GPU.shared_memory, "shared memory")

        launch("fwd")
        out = dense(q.float(), k.float(), v.float(), self.lengths)
        out.register_hook(lambda _: launch("bwd"))
        return out


options = kernel_options(GPU.capability, 256, torch.bfloat16)
found = {"torch": shared_bytes(tile_table.packed_attention(256, "bf16"), {})}
graphs = trace_tt_ext_kernel(256)
found["reduced"] = shared_bytes(graphs, options, to_machine_code=True)

graphs = tile_table.packed_attention(128, "bf16")
candidates.FlexAttention = Launcher
selection.gpu_info = lambda _: GPU
forced = AttentionConfig(kernel_options={f"bwd_{name}": value for name, value in OVERSIZED.items()})
choice = selection.choose(
    candidates.AttentionSpec(2, 1, 128, torch.bfloat16, True), torch.device("cpu"), forced, by_timing=False
)
found |= {"choice": str(choice), "kind": choice.candidate.kind}
print(f"\n{json.dumps(found)}", flush=True)
os._exit(0)

"""For test_flash_attention.py, on the null GPU: prints which of the stand-ins' kernels each piece of work launches."""

import json

import dense_flash
import torch
from torch.nn.attention import current_flash_attention_impl

from tools.null_gpu import counters
from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.attention.selection import choose
from tt_ext.config.schema import AttentionConfig

DEVICE, SPEC = torch.device("cuda", 0), AttentionSpec(32, 8, 128, torch.bfloat16, backward=True)


def layer(attention, q, k, v):
    return attention.attend(q, k, v, 0.0)


def train(function, backend, lengths):
    attention = backend(lengths)
    attention.prepare(DEVICE, None)
    inputs = [
        torch.empty(1, sum(lengths), heads, 128, dtype=SPEC.dtype, device=DEVICE)
        .transpose(1, 2)
        .requires_grad_()
        for heads in (32, 8, 8)
    ]
    dense_flash.calls.clear()
    before = counters.totals()
    with without_cudnn_attention():
        torch.autograd.grad(function(attention, *inputs).sum(), inputs)
    counted = {name: counters.totals()[name] - before[name] for name in ("host_syncs", "compiles")}
    return {"kernels": [" ".join(call) for call in dense_flash.calls], **counted}


def chosen(kind):
    return choose(SPEC, DEVICE, AttentionConfig(backend=kind)).candidate.backend(SPEC.dtype)


found, compiled = {}, torch.compile(layer, fullgraph=True, dynamic=True)
for kind in ("flash_attention_3", "flash_attention_4"):
    found[kind] = [train(compiled, chosen(kind), lengths) for lengths in ([300, 1, 90], [70, 500])]
found["varlen"] = train(layer, chosen("varlen"), [300, 90])["kernels"]
found["sdpa"] = train(layer, PackedAttention, [300, 90])["kernels"]
print(json.dumps(found | {"active": current_flash_attention_impl()}))

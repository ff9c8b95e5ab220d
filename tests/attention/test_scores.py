"""A model's own scale, soft cap and sinks, against dense attention in float64."""

import pytest
import torch

from tt_ext.attention import flex, packed, sdpa
from tt_ext.attention.packed import DocumentBounds
from tt_ext.attention.sdpa import ScoreOptions

LENGTHS = [70, 1, 57]
OPTIONS = {
    "scale": ScoreOptions(scale=0.7),
    "soft_cap": ScoreOptions(0.7, soft_cap=2.0),
    "sinks": ScoreOptions(0.7, 2.0, sinks=torch.linspace(-1, 4, 4)),
}


def dense(q, k, v, window, scores):
    ids = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    distance = torch.arange(len(ids))[:, None] - torch.arange(len(ids))
    visible = (ids[:, None] == ids) & (distance >= 0) & (distance < (window or len(ids)))
    k, v = (x.double().repeat_interleave(2, dim=1) for x in (k, v))
    logits = q.double() @ k.mT * scores.scale
    if scores.soft_cap:
        logits = scores.soft_cap * (logits / scores.soft_cap).tanh()
    weights = logits.exp() * visible
    sinks = 0 if scores.sinks is None else scores.sinks.double().exp()[:, None, None]
    return (weights / (weights.sum(-1, keepdim=True) + sinks) @ v).float()


def inputs():
    return [torch.randn(1, heads, sum(LENGTHS), 16) for heads in (4, 2, 2)]


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("name", OPTIONS)
def test_per_document_attention_in_several_blocks(monkeypatch, name, window):
    monkeypatch.setattr(sdpa, "_EXPLICIT_QUERIES", 32)
    qkv = [x.requires_grad_() for x in inputs()]
    found = packed.PackedAttention(LENGTHS).attend(*qkv, 0.0, window, OPTIONS[name])
    expected, upstream = dense(*qkv, window, OPTIONS[name]), torch.randn_like(found)
    results = [(out, *torch.autograd.grad(out, qkv, upstream)) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_function_that_flex_compiles(name):
    qkv, mask = inputs(), DocumentBounds(LENGTHS).block_tables(20)
    found = flex.kernel(*qkv, mask, {}, OPTIONS[name])
    torch.testing.assert_close(found, dense(*qkv, 20, OPTIONS[name]), rtol=0, atol=2e-5)

"""Dense attention in float64, as the oracle for every back end."""

import torch


def dense(q, k, v, lengths, window=None):
    ids, places = (
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        torch.arange(sum(lengths)),
    )
    age = places[:, None] - places
    visible = (ids[:, None] == ids) & (age >= 0) & (age < (window or len(places)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible.to(q.device), -torch.inf)
    return scores.softmax(-1) @ v


def assert_matches_dense(backend, lengths, heads, device="cpu", tolerance=1e-5):
    sizes = [(1, n, sum(lengths), heads.dim) for n in (heads.queries, heads.keys, heads.keys, heads.queries)]
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(size, device=device).to(heads.dtype) for size in sizes)
    exact = [x.double().requires_grad_() for x in inputs]
    found = [backend(lengths).attend(*(x.requires_grad_(heads.backward) for x in inputs), 0.0, heads.window)]
    expected = [dense(*exact, lengths, heads.window)]
    if heads.backward:
        found += torch.autograd.grad(found[0], inputs, upstream)
        expected += torch.autograd.grad(expected[0], exact, upstream.double())
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()

"""Dense attention in float64, as the oracle for every back end."""

import torch


def dense(q, k, v, lengths, window=None):
    ids, positions = (
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        torch.arange(sum(lengths)),
    )
    distance = positions[:, None] - positions
    visible = (ids[:, None] == ids) & (distance >= 0) & (distance < (window or len(positions)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~visible.to(q.device), -torch.inf)
    return scores.softmax(-1) @ v


def assert_matches_dense(backend, lengths, spec, device="cpu", tolerance=1e-5):
    sizes = [
        (1, n, sum(lengths), spec.head_dim)
        for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads, spec.num_heads)
    ]
    torch.manual_seed(0)
    *inputs, grad_output = (torch.randn(size, device=device).to(spec.dtype) for size in sizes)
    exact = [x.double().requires_grad_() for x in inputs]
    found = [backend(lengths).attend(*(x.requires_grad_(spec.backward) for x in inputs), 0.0, spec.window)]
    expected = [dense(*exact, lengths, spec.window)]
    if spec.backward:
        found += torch.autograd.grad(found[0], inputs, grad_output)
        expected += torch.autograd.grad(expected[0], exact, grad_output.double())
    for result, reference in zip(found, expected, strict=True):
        assert (result - reference).abs().max() <= tolerance * reference.abs().max()

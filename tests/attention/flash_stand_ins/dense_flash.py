"""With this folder on the path, FlashAttention 3 and 4 seem installed. Both compute dense attention, on any device.

Tensors are [s, heads, d]. A window's side of None or -1 is unlimited, as in the real kernels.
"""

import torch

calls = []  # (impl, direction) of each launch


def forward(impl, q, k, v, cu_seqlens, scale, causal, left, right):
    calls.append((impl, "forward"))
    scores = _scores(q, k, cu_seqlens, scale, causal, left, right)
    out = scores.softmax(-1) @ _by_query_head(v, q)
    return out.transpose(0, 1).to(q.dtype).contiguous(), scores.logsumexp(-1)


def backward(impl, grad, q, k, v, out, logsumexp, cu_seqlens, scale, causal, left, right):
    """From the saved output and logsumexp, as the real kernels do, so that wrong ones give wrong gradients."""
    calls.append((impl, "backward"))
    weights = (_scores(q, k, cu_seqlens, scale, causal, left, right) - logsumexp[..., None]).exp()
    grad, out, queries, keys, values = (_by_query_head(x, q) for x in (grad, out, q, k, v))
    grad_scores = weights * (grad @ values.mT - (grad * out).sum(-1, keepdim=True)) * _scale(scale, q)
    by_head = grad_scores @ keys, grad_scores.mT @ queries, weights.mT @ grad
    return tuple(
        gradient.unflatten(0, (x.shape[1], -1)).sum(1).transpose(0, 1).to(x.dtype).contiguous()
        for gradient, x in zip(by_head, (q, k, v), strict=True)
    )


def _scores(q, k, cu_seqlens, scale, causal, left, right):
    assert (cu_seqlens.dtype, cu_seqlens.device, q.stride(-1)) == (torch.int32, q.device, 1)
    positions = torch.arange(len(q), device=q.device)
    documents, behind = torch.searchsorted(cu_seqlens, positions, right=True), positions[:, None] - positions
    left, right = (len(q) if side in (None, -1) else side for side in (left, 0 if causal else right))
    visible = (documents[:, None] == documents) & (behind <= left) & (behind >= -right)
    scores = _by_query_head(q, q) @ _by_query_head(k, q).mT * _scale(scale, q)
    return scores.masked_fill(~visible, -torch.inf)


def _scale(scale, q):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _by_query_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1).transpose(0, 1)

"""Causal attention without a special kernel: by SDPA, or by formula for scores that SDPA cannot compute.

torch.compile would unroll the loop over documents, and compile again for every new set of lengths. A compiled
layer therefore calls `packed_sdpa`, a custom operator that takes the documents' bounds as a tensor.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_EXPLICIT_QUERIES = 512


class ScoreOptions(NamedTuple):
    scale: float | None = None  # None is 1 / sqrt(head_dim).
    soft_cap: float | None = None  # Scores become soft_cap * tanh(score / soft_cap).
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, with no value

    @property
    def fits_sdpa(self) -> bool:
        return self.soft_cap is None and self.sinks is None


PLAIN = ScoreOptions()


def explicit_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, dropout: float, scores: ScoreOptions
) -> Tensor:
    """q: [b, heads, s, d]; k and v: [b, kv_heads, keys, d]; `visible` broadcasts to [b, heads, s, keys]."""
    batch, heads, length, head_dim = q.shape
    # The query heads that share a key head are stacked as one long sequence, so that no key is copied.
    by_key_head = (batch, k.shape[1], heads // k.shape[1] * length, -1)
    logits = (q.reshape(by_key_head) @ k.mT).view(batch, heads, length, -1).float()
    logits = logits * (head_dim**-0.5 if scores.scale is None else scores.scale)
    if scores.soft_cap is not None:
        logits = scores.soft_cap * torch.tanh(logits / scores.soft_cap)
    logits = logits.masked_fill(~visible, -torch.inf)
    weights = logits.softmax(-1)
    if scores.sinks is not None:
        weights = weights * share_beside_sinks(logits.logsumexp(-1), scores.sinks)
    weights = torch.dropout(weights, dropout, train=True).to(v.dtype)
    return (weights.view(by_key_head) @ v).view(batch, heads, length, -1)


def share_beside_sinks(logsumexp: Tensor, sinks: Tensor) -> Tensor:
    """The probability that the real keys keep: from [b, heads, s] and [heads] to [b, heads, s, 1]."""
    return torch.sigmoid(logsumexp - sinks.float()[:, None])[..., None]


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Around anything that attends, outside its compiled graph.

    On an H100 torch prefers cuDNN for SDPA, and in torch 2.16 for `varlen_attn` too. cuDNN builds a plan for each
    new shape, which can take longer than a whole step, and nearly every document and pack has a new shape.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None, scale: float | None = None
) -> Tensor:
    """Causal if there is no mask."""
    if k.shape[1] < q.shape[1] and q.is_cuda:
        # With GQA, SDPA falls back to its quadratic-memory math kernel wherever flash attention cannot run.
        k, v = repeat_key_heads(q, k, v)
    return F.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=k.shape[1] < q.shape[1],
    )


def repeat_key_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeats the heads of k and v to match the number of query heads."""
    group = q.shape[1] // k.shape[1]
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions = PLAIN
) -> Tensor:
    """Attention within one document. q: [b, heads, s, d]; k and v: [b, heads or kv_heads, s, d]."""
    if scores.fits_sdpa and (window is None or q.shape[2] <= window):
        return sdpa(q, k, v, dropout, None, scores.scale)
    attend: Any = partial(attend_block, dropout=dropout, window=window, scores=scores)
    if torch.is_grad_enabled() and not scores.fits_sdpa:
        # Each block's scores are computed again in the backward pass, so memory stays linear in the length.
        attend = partial(checkpoint, attend, use_reentrant=False)
    blocks = _blocks(0, q.shape[2], window, scores)
    return torch.cat([attend(q[:, :, rows], k[:, :, keys], v[:, :, keys]) for rows, keys in blocks], dim=2)


def _blocks(start: int, end: int, window: int | None, scores: ScoreOptions) -> Iterator[tuple[slice, slice]]:
    """Divides a document's queries so that no mask is large. Yields each block with the keys that it sees."""
    reach = window or end - start
    size = reach if scores.fits_sdpa else _EXPLICIT_QUERIES
    for first in range(start, end, size):
        stop = min(first + size, end)
        yield slice(first, stop), slice(max(start, first - reach + 1), stop)


def attend_block(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None, scores: ScoreOptions
) -> Tensor:
    """The queries belong to the last of the keys' positions."""
    num_queries, num_keys = q.shape[2], k.shape[2]
    if scores.fits_sdpa and num_queries == num_keys:  # A first block is never longer than the window.
        return sdpa(q, k, v, dropout, None, scores.scale)
    positions = torch.arange(num_keys, device=q.device)
    distance = positions[num_keys - num_queries :, None] - positions
    visible = (distance >= 0) & (distance < (window or num_keys))
    if scores.fits_sdpa:
        return sdpa(q, k, v, dropout, visible, scores.scale)
    return explicit_attention(q, k, v, visible, dropout, scores)


def packed_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    host_cu_seqlens: Tensor,
    dropout: float,
    window: int | None,
    scores: ScoreOptions,
) -> Tensor:
    """`causal_attention` on each document, as one node of a compiled graph."""
    # Autocast does not reach into a custom operator.
    device_type = q.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else v.dtype
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    return _forward(q, k, v, scores.sinks, host_cu_seqlens, dropout, window, scores.scale, scores.soft_cap)[0]


@torch.library.custom_op("tt_ext::packed_sdpa", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    dropout: float,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Also returns the seed of its dropout."""
    out, scores = _empty_by_token(q), ScoreOptions(scale, soft_cap, sinks)
    seed = torch.randint(2**62, (1,), device="cpu") if dropout else _no_seed()
    with _repeatable(q.device, seed, dropout):
        for rows, keys in _packed_blocks(cu_seqlens, window, scores):
            block = q[:, :, rows], k[:, :, keys], v[:, :, keys]
            out[:, :, rows] = attend_block(*block, dropout, window, scores)
    return out, seed


@torch.library.custom_op("tt_ext::packed_sdpa_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    seed: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    dropout: float,
    window: int | None,
    scale: float | None,
    soft_cap: float | None,
) -> list[Tensor]:
    """The gradients of q, k, v and any sinks. It attends again, since SDPA does not return its logsumexp."""

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        return attend_block(q, k, v, dropout, window, ScoreOptions(scale, soft_cap, sinks))

    gradients = [gradient.zero_() for gradient in _empty_gradients(q, k, v, sinks)]
    with _repeatable(q.device, seed, dropout):
        for rows, keys in _packed_blocks(cu_seqlens, window, ScoreOptions(scale, soft_cap, sinks)):
            inputs, totals = (
                [x[0][:, :, rows], x[1][:, :, keys], x[2][:, :, keys], *x[3:]]
                for x in ([q, k, v] if sinks is None else [q, k, v, sinks], gradients)
            )
            # Autograd is switched off inside a custom operator, but torch.func works there.
            parts = torch.func.vjp(attend, *inputs)[1](grad_output[:, :, rows])
            for total, part in zip(totals, parts, strict=True):
                total += part
    return gradients


def _packed_blocks(
    cu_seqlens: Tensor, window: int | None, scores: ScoreOptions
) -> Iterator[tuple[slice, slice]]:
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        yield from _blocks(start, end, window, scores)


@contextmanager
def _repeatable(device: torch.device, seed: Tensor, dropout: float) -> Iterator[None]:
    """Gives both passes the same kernels, dtypes and dropout masks."""
    gpus = [device] if device.type == "cuda" else []
    with (
        without_cudnn_attention(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng(gpus, enabled=dropout > 0),
    ):
        if dropout:
            torch.manual_seed(int(seed))
        yield


def _no_seed() -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device="cpu")


def _empty_by_token(like: Tensor) -> Tensor:
    """[b, heads, s, d], stored as [b, s, heads, d]: the layout that the projections around attention use."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> list[Tensor]:
    return [*map(_empty_by_token, (q, k, v)), *([] if sinks is None else [torch.empty_like(sinks)])]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.settings = inputs[5:]


def _input_gradients(ctx: Any, grad_output: Tensor, _grad_seed: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(grad_output, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


_forward.register_fake(lambda q, *_: (_empty_by_token(q), _no_seed()))
_backward.register_fake(lambda _grad, _seed, q, k, v, sinks, *_: _empty_gradients(q, k, v, sinks))
_forward.register_autograd(_input_gradients, setup_context=_save_inputs)

"""A torch.compile back end that records its graphs, and CPU stand-ins for the attention kernels of a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.nn.attention import flex_attention

from support.attention_cases import dense

_graphs = []


@torch._dynamo.register_backend
def counting(graph, examples):
    _graphs.append(graph)
    return graph.forward


@torch._dynamo.register_backend
def counting_with_autograd(graph, examples):
    """Also traces the backward pass, as inductor does."""
    _graphs.append(graph)
    return aot_eager(graph, examples)


@contextmanager
def recorded_graphs(backend="counting"):
    """Yields the list of the graphs that models built in this block have compiled so far."""
    torch._dynamo.reset()
    _graphs.clear()
    with mock.patch.dict("os.environ", TORCH_COMPILE_BACKEND=backend):
        yield _graphs
    torch._dynamo.reset()


def operations(graph):
    """The names of what a graph calls, in its subgraphs too."""
    parts = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes if node.op.startswith("call")]
    return [getattr(node.target, "__name__", node.target).removesuffix(".default") for node in nodes]


def _flash(q, k, v, cu_seqlens, max_seqlen, scale, window_size_left):
    assert (cu_seqlens.dtype, max_seqlen) == (torch.int32, cu_seqlens.diff().max())
    q = q if scale is None else q * scale * q.shape[-1] ** 0.5
    by_head = (x.transpose(0, 1)[None] for x in (q, k, v))
    return dense(*by_head, cu_seqlens.diff().tolist(), window_size_left + 1)[0].transpose(0, 1).contiguous()


def _flash_forward(q, k, v, cu_seqlens, _, longest, *_others, scale=None, window_size_left, **named):
    assert named["window_size_right"] == 0
    out = _flash(q, k, v, cu_seqlens, longest, scale, window_size_left)
    return out, torch.zeros(q.shape[1], len(q)), *(torch.empty(0) for _ in range(3))


def _flash_backward(grad, q, k, v, _out, _lse, cu_seqlens, _, longest, *_others, scale=None, **named):
    def attend(q, k, v):
        return _flash(q, k, v, cu_seqlens, longest, scale, named["window_size_left"])

    return tuple(x.contiguous() for x in torch.func.vjp(attend, q, k, v)[1](grad))


@contextmanager
def gpu_kernels_on_cpu():
    """torch's own `varlen_attn` and `flex_attention` then run in both directions, as dense attention."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(flex_attention, "_validate_device", lambda *_: None),
    ):
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield

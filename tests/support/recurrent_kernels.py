"""CPU stand-ins for flash-linear-attention, causal-conv1d and mamba-ssm, with their signatures and their checks.

Each computes a token at a time. transformers binds them as it would the real packages, so it also drops the
arguments that they do not take.
"""

import importlib
import inspect
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers.integrations import hub_kernels

_NO_LIMIT = (0.0, float("inf"))
# The packages' modules, their functions, and what transformers' model files call those.
_KERNELS = (
    ("causal_conv1d", "causal_conv1d_fn", "causal_conv1d_fn"),
    ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", "torch_chunk_gated_delta_rule"),
    ("fla.ops.kda", "chunk_kda", "chunk_kimi_delta_attention"),
    ("mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined", "mamba2_chunk_scan"),
    (
        "mamba_ssm.ops.triton.ssd_combined",
        "mamba_split_conv1d_scan_combined",
        "mamba2_split_conv1d_scan_combined",
    ),
    ("mamba_ssm.ops.selective_scan_interface", "selective_scan_fn", "mamba_selective_scan"),
)


class Kernels:
    """The kernel named in `ignoring` ignores boundaries. That in `ignoring_backward` does so only for gradients."""

    def __init__(self, ignoring=None, ignoring_backward=None, in_tf32=False):
        self.in_tf32 = in_tf32
        self.ignoring, self.ignoring_backward = ignoring, ignoring_backward
        self.bounded_calls = Counter()

    def causal_conv1d_fn(
        self,
        x,
        weight,
        bias=None,
        seq_idx=None,
        initial_states=None,
        return_final_states=False,
        final_states_out=None,
        activation=None,
    ):
        assert seq_idx is None or x.stride(1) == 1, "seq_idx is only supported for channel last layout"
        out = self._run("causal_conv1d_fn", _convolve, seq_idx, x.mT, weight, bias, activation)
        return out.mT.to(x.dtype)

    def chunk_gated_delta_rule(
        self,
        q,
        k,
        v,
        g,
        beta,
        scale=None,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        cu_seqlens=None,
        **kwargs,
    ):
        return self.chunk_kda(
            q,
            k,
            v,
            g[..., None],
            beta,
            scale,
            initial_state,
            output_final_state,
            use_qk_l2norm_in_kernel,
            cu_seqlens,
        )

    def chunk_kda(
        self,
        q,
        k,
        v,
        g,
        beta,
        scale=None,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        cu_seqlens=None,
        **kwargs,
    ):
        assert use_qk_l2norm_in_kernel
        assert initial_state is None
        seq_idx = None
        if cu_seqlens is not None:
            assert (len(q), cu_seqlens[0], cu_seqlens[-1]) == (1, 0, q.shape[1])
            seq_idx = torch.repeat_interleave(cu_seqlens.diff())[None].int()
        return self._run("fla", _delta_rule, seq_idx, q, k, v, g, beta).to(v.dtype), None

    def mamba_chunk_scan_combined(
        self,
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D=None,
        z=None,
        dt_bias=None,
        initial_states=None,
        seq_idx=None,
        cu_seqlens=None,
        dt_softplus=False,
        dt_limit=_NO_LIMIT,
        return_final_states=False,
        return_varlen_states=False,
    ):
        assert dt_softplus
        dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
        out = self._run("mamba_chunk_scan_combined", _scan, seq_idx, x, dt, A[:, None], B, C, D).to(x.dtype)
        return (out, None) if return_final_states else out

    def mamba_split_conv1d_scan_combined(
        self,
        zxbcdt,
        conv1d_weight,
        conv1d_bias,
        dt_bias,
        A,
        D,
        chunk_size,
        initial_states=None,
        seq_idx=None,
        dt_limit=_NO_LIMIT,
        return_final_states=False,
        activation="silu",
        rmsnorm_weight=None,
        rmsnorm_eps=1e-6,
        outproj_weight=None,
        outproj_bias=None,
        headdim=None,
        ngroups=1,
        norm_before_gate=True,
    ):
        assert not norm_before_gate
        width, channels = len(A) * headdim, len(conv1d_weight)

        def fused(seq_idx):
            z, xbc, dt = zxbcdt.split([width, channels, len(A)], -1)
            xbc = _convolve(seq_idx, xbc, conv1d_weight, conv1d_bias, activation)
            x, bc = (
                xbc[..., :width].unflatten(-1, (-1, headdim)),
                xbc[..., width:].unflatten(-1, (2, ngroups, -1)),
            )
            dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
            out = _scan(seq_idx, x, dt, A[:, None], *bc.unbind(2), D).flatten(2) * F.silu(z.float())
            out = F.rms_norm(out.unflatten(-1, (ngroups, -1)), [width // ngroups], eps=rmsnorm_eps).flatten(2)
            return F.linear((out * rmsnorm_weight).to(zxbcdt.dtype), outproj_weight, outproj_bias)

        return self._run("mamba_split_conv1d_scan_combined", fused, seq_idx)

    def selective_scan_fn(
        self,
        u,
        delta,
        A,
        B,
        C,
        D=None,
        z=None,
        delta_bias=None,
        delta_softplus=False,
        return_last_state=False,
    ):
        """It takes no boundaries."""
        dt = F.softplus(delta.mT.float() + delta_bias)
        out = _scan(None, u.mT[..., None], dt, A, B.mT[:, :, None], C.mT[:, :, None], D)[..., 0].mT
        out = (out * F.silu(z)).to(u.dtype)
        return (out, None) if return_last_state else out

    def _run(self, name, compute, seq_idx, *arguments):
        if seq_idx is not None:
            assert seq_idx.dtype == torch.int32
            self.bounded_calls[name] += 1
        out = compute(None if name == self.ignoring else seq_idx, *arguments)
        if self.in_tf32 and name == "fla":  # Its rounding depends on where in the sequence a token is.
            out = out * (1 + 2**-10 * torch.arange(out.numel()).sin().view(out.shape))
        if name == self.ignoring_backward and out.requires_grad:
            leaking = compute(None, *arguments)
            return out.detach() + (leaking - leaking.detach())
        return out


def _continues(seq_idx, x, distance=1):
    """[rows, tokens]: 1 where the token that far back is of the same document. Like mamba-ssm, we multiply by it."""
    seq_idx = torch.zeros(x.shape[:2]) if seq_idx is None else seq_idx
    assert seq_idx.shape == x.shape[:2]
    return (F.pad(seq_idx, (distance, 0), value=-1)[:, : x.shape[1]] == seq_idx).float()


def _convolve(seq_idx, x, weight, bias, activation):
    out = 0 if bias is None else bias.float()
    for distance, taps in enumerate(weight.flip(1).T.float()):
        earlier = F.pad(x, (0, 0, distance, 0))[:, : x.shape[1]]
        out = out + earlier * taps * _continues(seq_idx, x, distance)[..., None]
    return F.silu(out) if activation else out


def _delta_rule(seq_idx, q, k, v, g, beta):
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay, state, outputs = g.exp() * _continues(seq_idx, v)[..., None, None], 0, []
    columns = (x[..., None].unbind(1) for x in (q, k, decay, beta[..., None] * k))
    for query, key, kept, written, value in zip(*columns, v[..., None, :].unbind(1), strict=True):
        state = state * kept
        state = state + written * (value - (state * key).sum(-2, keepdim=True))
        outputs.append((state * query).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


def _scan(seq_idx, x, dt, A, B, C, D):
    """x: [rows, tokens, heads, width]; A: [heads, states or 1]; B and C: [rows, tokens, groups, states]."""
    B, C = (y.float().repeat_interleave(x.shape[2] // y.shape[2], 2)[..., None, :] for y in (B, C))
    decay = ((dt[..., None] * A).exp() * _continues(seq_idx, x)[..., None, None])[..., None, :]
    states = [0]
    for kept, added in zip(decay.unbind(1), ((dt[..., None] * x)[..., None] * B).unbind(1), strict=True):
        states.append(states[-1] * kept + added)
    return (torch.stack(states[1:], 1) * C).sum(-1) + D[:, None] * x


@contextmanager
def installed(model_type, **faults):
    """Yields the `Kernels` that this family's model file then calls."""
    kernels = Kernels(**faults)
    model_file = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    if not hasattr(hub_kernels, "use_kernel_func_from_hub_with_fallback"):
        pytest.skip("this version of transformers finds its kernels in another way")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, create=True))
        for path, name, own_name in _KERNELS:
            package = path.partition(".")[0]
            for module in {package, path} - sys.modules.keys():
                sys.modules[module] = ModuleType(module)
                stack.callback(sys.modules.pop, module)
            stack.enter_context(
                mock.patch.object(sys.modules[path], name, getattr(kernels, name), create=True)
            )
            if hasattr(model_file, own_name):
                bind = hub_kernels.use_kernel_func_from_hub_with_fallback(name, package)
                bound = bind(inspect.unwrap(getattr(model_file, own_name)))
                stack.enter_context(mock.patch.object(model_file, own_name, bound))
        yield kernels

"""Faster versions of torchtune's norm and feed-forward layer, with the same results."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchtune.modules import FeedForward, RMSNorm


class FusedRMSNorm(RMSNorm):
    """torchtune's upcasts only the input. Given a weight of another dtype, torch warns and skips its fused kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.scale.float(), self.eps).to(x.dtype)


def fuse_norms(decoder: nn.Module) -> None:
    """For a decoder that one of torchtune's own builders made."""
    for module in decoder.modules():
        if type(module) is RMSNorm:
            module.__class__ = FusedRMSNorm


class SwiGLU(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1(x), self.w3(x)
        if torch.compiler.is_compiling():
            return self.w2(F.silu(gate) * up)  # The compiler fuses and recomputes this itself.
        return self.w2(_SiluTimes.apply(gate, up))


class _SiluTimes(torch.autograd.Function):
    """silu(gate) * up. The backward pass recomputes the silu, so one activation fewer is kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad_output * up, gate), F.silu(gate).mul_(grad_output)

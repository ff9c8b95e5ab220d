"""torchtune's layers, with the same values from fewer passes over memory and fewer saved tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchtune.modules import FeedForward


class SwiGLU(FeedForward):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w1(x), self.w3(x)
        if torch.compiler.is_compiling():
            return self.w2(F.silu(gate) * up)  # The compiler fuses and recomputes this itself.
        return self.w2(_Gated.apply(gate, up))


class _Gated(torch.autograd.Function):
    """silu(gate) * up. It computes the silu again in backward, which saves a tensor of the MLP's width."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)

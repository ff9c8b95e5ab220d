"""A decoder run up to, but not through, its head."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.attention.documents import Documents
from tt_ext.compat.pytorch import allow_recompiles
from tt_ext.runtime.route import Route, computing_on


class Backbone(nn.Module):
    """FSDP's root. It keeps the head gathered after its forward pass, so that the loss can use it."""

    def __init__(self, decoder: TransformerDecoder) -> None:
        super().__init__()
        self.decoder = decoder
        self.checkpointing = False
        self.offloading = False
        self.compiled = False

    def forward(
        self, tokens: Tensor, positions: Tensor, rows: Tensor, layout: Documents, route: Route
    ) -> Tensor:
        """tokens and positions: [1, s]; returns the normed hidden states at `rows`: [n, width]."""
        hidden = self.decoder.tok_embeddings(tokens)
        if route.precision != "stored":
            hidden = hidden.float()  # The residual stream is what outgrows fp16 first.
        for layer in self.decoder.layers:
            if self.checkpointing and torch.is_grad_enabled():
                with self._saving_inputs(hidden):
                    hidden = checkpoint(
                        self._run, layer, hidden, positions, layout, route, use_reentrant=False
                    )
            else:
                hidden = self._run(layer, hidden, positions, layout, route)
        return self.decoder.norm(hidden[0].index_select(0, rows))

    def _run(
        self, layer: nn.Module, hidden: Tensor, positions: Tensor, layout: Documents, route: Route
    ) -> Tensor:
        switch = {"compiled": route.compile} if self.compiled else {}
        with computing_on(route, hidden.device):
            return layer(hidden, mask=layout, input_pos=positions, **switch)

    def _saving_inputs(self, hidden: Tensor) -> AbstractContextManager[Any]:
        return (
            torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda) if self.offloading else nullcontext()
        )

    def head_parameters(self) -> list[nn.Parameter]:
        head = self.decoder.output
        return list((head.tied_module if isinstance(head, TiedLinear) else head).parameters())

    def compile_layers(self) -> None:
        """Only `forward`: FSDP's hooks stay outside the graph, and a route can still ask for eager code."""
        # Two models, training and validation, and the first layer, whose input may need no gradient.
        allow_recompiles(32)
        backend = os.environ.get("TORCH_COMPILE_BACKEND", "inductor")
        for layer in self.decoder.layers:
            layer.forward = _either(
                layer.forward, torch.compile(layer.forward, backend=backend, dynamic=True)
            )
        self.compiled = True

    def shard(self, mesh: DeviceMesh, reshard_after_forward: bool, cpu_offload: bool) -> None:
        policy = CPUOffloadPolicy() if cpu_offload and mesh.device_type != "cpu" else OffloadPolicy()
        units = list(self.decoder.layers)
        if not isinstance(self.decoder.output, TiedLinear):
            units.append(self.decoder.tok_embeddings)
        for unit in units:
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard_after_forward, offload_policy=policy)
        fully_shard(self, mesh=mesh, reshard_after_forward=False, offload_policy=policy)


def _either(eager: Callable[..., Tensor], fast: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(*args: Any, compiled: bool = True, **kwargs: Any) -> Tensor:
        return (fast if compiled else eager)(*args, **kwargs)

    return forward

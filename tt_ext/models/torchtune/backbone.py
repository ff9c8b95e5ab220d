"""Runs a decoder as far as its final hidden states. The loss applies the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from torchtune.modules import TiedLinear, TransformerDecoder

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.config.blocks import ModelConfig
from tt_ext.models import parallelize
from tt_ext.models.fp8 import Fp8Layers
from tt_ext.models.interface import Head
from tt_ext.models.token_rows import TokenRows
from tt_ext.models.torchtune.layers import fuse_norms
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on
from tt_ext.runtime.sharding import Sharding


class Backbone(nn.Module):
    """FSDP's root. It keeps the head gathered after its forward pass, so that the loss can use it.

    Trained parameters are fp32 master weights, and each module runs on copies in `dtype`. Under FSDP2 its
    MixedPrecisionPolicy makes those copies. On one rank `_casts` makes them, so both compute the same values.
    """

    def __init__(self, decoder: TransformerDecoder, dtype: torch.dtype, config: ModelConfig) -> None:
        super().__init__()
        self.decoder, self.dtype, self.config = decoder, dtype, config
        fuse_norms(decoder)
        self.has_master_weights = any(p.requires_grad and p.dtype != dtype for p in decoder.parameters())
        self._windows = {getattr(layer.attn, "window", None) for layer in decoder.layers}
        self._fp8 = Fp8Layers()
        self._is_sharded = False
        self._kept_casts: dict[nn.Module, dict[str, Tensor]] | None = None
        self.checkpointing = config.enable_activation_checkpointing or config.enable_activation_offloading

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        indices: Tensor,
        attention: PackedAttention,
        mode: ExecutionMode,
    ) -> Tensor:
        """tokens and positions: [1, s]; returns the normed hidden states at `indices`: [n, hidden_size]."""
        hidden = self.decoder.tok_embeddings(tokens).to(self.dtype)
        if (token_rows := self._token_rows("embedding_rows")) is not None:
            hidden = token_rows.add_to_embeddings(hidden, tokens)
        checkpointing = (self.checkpointing or mode.needs_checkpointing) and torch.is_grad_enabled()
        if mode.precision != "stored":
            hidden = hidden.float()  # The residual stream is the first activation to overflow fp16.
        for window in self._windows:
            attention.prepare(hidden.device, window)
        for layer in self.decoder.layers:
            if checkpointing:
                with parallelize.offloading_activations(self.config, hidden.device):
                    hidden = checkpoint(
                        self._run_layer, layer, hidden, positions, attention, mode, use_reentrant=False
                    )
            else:
                hidden = self._run_layer(layer, hidden, positions, attention, mode)
        return self._call(self.decoder.norm, hidden[0].index_select(0, indices))

    def head(self, mode: ExecutionMode) -> Head:
        """Its weights are cast once here, for all chunks of the loss."""
        head = self.decoder.output
        is_tied = isinstance(head, TiedLinear)
        owner = head.tied_module if is_tied else head
        casts = self._casts(owner)
        weights = dict(owner.named_parameters()) | casts
        token_rows = self._token_rows("embedding_rows" if is_tied else "head_rows")

        def logits(chunk: Tensor) -> Tensor:
            with computing_on(mode, chunk.device):
                if is_tied:
                    out = head.linear(chunk, weights["weight"])
                else:
                    out = functional_call(head, casts, (chunk,)) if casts else head(chunk)
                return out if token_rows is None else token_rows.add_to_logits(out, chunk)

        used = [*weights.values(), *(() if token_rows is None else token_rows.parameters())]
        return Head(
            logits,
            weights["weight"],
            weights.get("bias"),
            [tensor for tensor in used if tensor.requires_grad],
        )

    def _token_rows(self, name: str) -> TokenRows | None:
        return getattr(self.decoder, name, None)

    def _call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if casts := self._casts(module):
            return functional_call(module, casts, args, kwargs, tie_weights=False)
        return module(*args, **kwargs)

    def _casts(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's trained weights in the compute dtype. Their gradients flow back through the cast into fp32."""
        if self._is_sharded or not self.has_master_weights:
            return {}
        kept = {} if self._kept_casts is None else self._kept_casts
        if module not in kept:
            kept[module] = {
                name: p.to(self.dtype) for name, p in module.named_parameters() if p.requires_grad
            }
        return kept[module]

    @contextmanager
    def keeping_casts(self) -> Iterator[None]:
        """For sampling, which would otherwise cast every trained weight again for each token."""
        self._kept_casts = {}
        try:
            yield
        finally:
            self._kept_casts = None

    def _run_layer(
        self,
        layer: nn.Module,
        hidden: Tensor,
        positions: Tensor,
        attention: PackedAttention,
        mode: ExecutionMode,
    ) -> Tensor:
        switch = {"compiled": mode.compile} if self.config.compile else {}
        with computing_on(mode, hidden.device), self._fp8.following(mode), without_cudnn_attention():
            return self._call(layer, hidden, mask=attention, input_pos=positions, **switch)

    def parallelize(self, sharding: Sharding | None) -> None:
        decoder = self.decoder
        self._fp8.convert(decoder, decoder.layers, self.config, sharding)
        if self.config.compile:
            parallelize.compile_blocks(decoder.layers)
        if sharding is not None:
            # A tied embedding is also the head, so it belongs to the root.
            units = [*decoder.layers] + (
                [] if isinstance(decoder.output, TiedLinear) else [decoder.tok_embeddings]
            )
            # FSDP2 would also cast a quantized model's packed bytes, so there the adapters cast themselves.
            fsdp_casts = self.has_master_weights and not getattr(decoder, "quantize", None)
            parallelize.shard(self, units, sharding, self.config, self.dtype if fsdp_casts else None)
            self._is_sharded = True

"""A torchtune `TransformerDecoder` as a backbone: from `from_pretrained`, or from one of torchtune's builders."""

import copy
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.func import functional_call
from torchtune.modules import MultiHeadAttention, TiedLinear, TransformerDecoder
from torchtune.modules.peft import get_adapter_params, set_trainable_params
from torchtune.training import set_default_dtype

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.components import instantiate
from tt_ext.data.batch import Batch
from tt_ext.errors import UserError
from tt_ext.models import parallelize
from tt_ext.models.backbone import Backbone, ModelSpec, Root
from tt_ext.models.identity import builder_identity
from tt_ext.models.lora import runs_merged
from tt_ext.models.settings import ModelSettings
from tt_ext.models.torchtune.architecture import architecture_identity, read_architecture
from tt_ext.models.torchtune.checkpoint import TorchtuneCheckpoint
from tt_ext.models.torchtune.modules import SelfAttention, accept_packed_attention, build_decoder, fuse_norms
from tt_ext.models.weights import CheckpointerWeights, Weights
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_MODULES_OF_TARGET = {"mlp": ("w1", "w2", "w3")}


class TorchtuneBackbone(Backbone):
    name = "torchtune"
    embedding_name, head_name = "tok_embeddings", "output"

    def __init__(
        self,
        decoder: TransformerDecoder,
        settings: ModelSettings,
        dtype: torch.dtype,
        identity: dict[str, Any],
    ) -> None:
        super().__init__(decoder, settings, dtype)
        self.checkpoint = TorchtuneCheckpoint(decoder, settings.weights)
        self._identity = identity

    @classmethod
    def from_pretrained(cls, settings: ModelSettings, dtype: torch.dtype) -> "TorchtuneBackbone":
        architecture = read_architecture(settings.weights.folder, settings.weights.label)
        with set_default_dtype(dtype), torch.device("meta"):
            decoder = build_decoder(architecture).requires_grad_(not settings.frozen)
        return cls(decoder, settings, dtype, architecture_identity(architecture) | settings.identity())

    @classmethod
    def from_component(cls, config: ModelConfig, dtype: torch.dtype, frozen: bool) -> "TorchtuneBackbone":
        """For a torchtune builder with a checkpointer, or for a function that calls `from_pretrained`."""
        with set_default_dtype(dtype), torch.device("meta"):
            decoder = instantiate(config.key, config.component)
        _adopt_attention(decoder, config)
        if backbone := vars(decoder).pop("pretrained_backbone", None):
            backbone.settings = replace(backbone.settings, frozen=frozen or backbone.settings.frozen)
            decoder.state_dict_check.remove()  # Only stock recipes load a state dict over these weights.
        elif config.checkpointer is None:
            raise UserError(
                f"{config.key} names a builder that loads no weights. Add a '{config.checkpointer_key}' block, "
                "or use from_pretrained."
            )
        else:
            weights = CheckpointerWeights(config.checkpointer_key, config.checkpointer)
            _check_against_config(decoder, weights, config.key)
            backbone = cls(decoder, ModelSettings(weights, frozen), dtype, builder_identity(config.component))
        if backbone.adapter is None and (adapters := get_adapter_params(decoder)):
            set_trainable_params(decoder, adapters)
        return backbone

    def blocks(self) -> list[nn.Module]:
        return list(self.module.layers)

    def head_module(self) -> Any:
        return self.module.output.tied_module if self.is_tied() else self.module.output

    def is_tied(self) -> bool:
        return isinstance(self.module.output, TiedLinear)

    def untie_head(self) -> None:
        weight = self.module.tok_embeddings.weight
        head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta", dtype=weight.dtype)
        self.module.output = head.requires_grad_(weight.requires_grad)

    def lora_targets(self, targets: Collection[str]) -> list[str]:
        endings = {ending for target in targets for ending in _MODULES_OF_TARGET.get(target, (target,))}
        return [name for name, _ in self.module.named_modules() if name.rpartition(".")[2] in endings]

    def describe(self) -> ModelSpec:
        first = self.module.layers[0].attn
        # torchtune's own module repeats the KV heads before attention, and its RoPE table has a fixed length.
        is_stock = not isinstance(first, SelfAttention)
        windows = [getattr(layer.attn, "window", None) for layer in self.module.layers]
        attention = AttentionSpec(
            first.num_heads,
            first.num_heads if is_stock else first.num_kv_heads,
            first.head_dim,
            self.dtype,
            backward=bool(self.trainable()),
            window=next(filter(None, windows), None),
        )
        return self._spec(
            attention, windows, max_positions=self.module.max_seq_len, has_position_table=is_stock
        )

    def identity(self) -> dict[str, Any]:
        return self._identity

    def wrap(self, config: ModelConfig, spec: ModelSpec, world: World) -> Root:
        for name, buffer in self.module.named_buffers():
            if buffer.is_meta:
                raise UserError(f"The buffer {name} has no value: give its module a `rope_init`.")
        return TorchtuneRoot(self, config, spec)


class TorchtuneRoot(Root):
    def __init__(self, backbone: Backbone, config: ModelConfig, spec: ModelSpec) -> None:
        super().__init__(backbone, config, spec)
        fuse_norms(self.module)
        self._windows = {getattr(layer.attn, "window", None) for layer in self.module.layers}
        if config.compile:
            self._compile(self.module.layers)

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        return self(batch.tokens, batch.positions, batch.loss_indices, attention, mode)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        indices: Tensor,
        attention: PackedAttention,
        mode: ExecutionMode,
    ) -> Tensor:
        """tokens and positions: [1, s]; returns the normed hidden states at `indices`: [n, hidden_size]."""
        decoder = self.module
        hidden = decoder.tok_embeddings(tokens).to(self.dtype)
        if (token_rows := getattr(decoder, "embedding_rows", None)) is not None:
            hidden = token_rows.add_to_embeddings(hidden, tokens)
        if mode.precision != "stored":
            hidden = hidden.float()  # The residual stream is the first activation to overflow fp16.
        for window in self._windows:
            attention.prepare(hidden.device, window)
        for layer in decoder.layers:
            run = partial(self._run_layer, layer, attention, mode)
            hidden = parallelize.run_block(run, (hidden, positions), self.config, mode)
        return self._call(decoder.norm, hidden[0].index_select(0, indices))

    def fsdp_units(self) -> list[nn.Module]:
        # A tied embedding is also the head, so it belongs to the root.
        return [*self.module.layers, *([] if self.backbone.is_tied() else [self.module.tok_embeddings])]

    def _projection(self) -> tuple[Callable[[Tensor], Tensor], dict[str, Tensor]]:
        head, owner = self.module.output, self.backbone.head_module()
        casts = self._casts(owner)
        if self.backbone.is_tied():
            return partial(head.linear, weight=casts.get("weight", owner.weight)), casts
        return (partial(functional_call, head, casts) if casts else head), casts

    def _run_layer(
        self,
        layer: nn.Module,
        attention: PackedAttention,
        mode: ExecutionMode,
        hidden: Tensor,
        positions: Tensor,
    ) -> Tensor:
        self._mode = mode
        with computing_on(mode, hidden.device), self.backbone.fp8.following(mode), without_cudnn_attention():
            return self._call(layer, hidden, mask=attention, input_pos=positions)

    def _call(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if casts := self._casts(module):
            return functional_call(module, casts, args, kwargs, tie_weights=False)
        return module(*args, **kwargs)

    def _casts(self, module: nn.Module) -> dict[str, Tensor]:
        """The module's trained weights in the compute dtype. Their gradients flow back through the cast into fp32.

        That includes adapters, since the LoRA layers of torchtune's builders do not cast their own.
        """
        if isinstance(self, FSDPModule) or not self.has_master_weights:
            return {}
        kept = {} if self._kept_casts is None else self._kept_casts
        if module not in kept:
            if self._kept_casts is not None and runs_merged(module):
                return {}
            kept[module] = {
                name: p.to(self.dtype) for name, p in module.named_parameters() if p.requires_grad
            }
        return kept[module]


def _adopt_attention(decoder: Any, config: ModelConfig) -> None:
    name = config.component["_component_"]
    if not isinstance(decoder, TransformerDecoder):
        raise UserError(
            f"{name} builds a {type(decoder).__name__}, but {config.key} must be a TransformerDecoder."
        )
    for layer in decoder.layers:
        attention = getattr(layer, "attn", layer)
        if not isinstance(attention, MultiHeadAttention):
            raise UserError(
                f"{name} has {type(attention).__name__} layers, which cannot attend per document. "
                "Use a model built on torchtune's MultiHeadAttention."
            )
        if not isinstance(attention, SelfAttention):
            accept_packed_attention(attention)


def _check_against_config(decoder: TransformerDecoder, weights: Weights, key: str) -> None:
    """A warning, not an error: torchtune runs such a config, and the user may mean it."""
    try:
        architecture = read_architecture(weights.folder, weights.label)
    except UserError:
        return  # A family or a format that only torchtune knows.
    hint = f"Its logits will differ from transformers'. {key}=tt_ext.models.from_pretrained reads the file."
    rope = copy.deepcopy(decoder.layers[0].attn.pos_embeddings)
    if hasattr(rope, "rope_init"):
        rope.max_seq_len = 1
        rope.rope_init()
        from_config, from_builder = torch.tensor(architecture.rope_frequencies), getattr(rope, "theta", None)
        if from_builder is not None and (
            from_config.shape != from_builder.shape
            or not torch.allclose(from_config, from_builder.float(), 1e-3, 0)
        ):
            logger.warning(
                f"the RoPE base or scaling of {key} is not that of {weights.folder / 'config.json'}. {hint}"
            )
    if architecture.qk_norm:
        logger.warning(
            f"{weights.label} norms q and k before RoPE, but torchtune's attention does so after. {hint}"
        )

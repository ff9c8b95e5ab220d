"""A student or a live teacher, from its config blocks to its hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torchtune.modules import MultiHeadAttention, TransformerDecoder
from torchtune.modules.peft import get_adapter_params, set_trainable_params
from torchtune.training import set_default_dtype

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.components import instantiate
from tt_ext.config.schema import Config
from tt_ext.data.batch import Batch
from tt_ext.distributed import shards
from tt_ext.distributed.world import World
from tt_ext.errors import UserError
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.quantize import quantize_layers
from tt_ext.models.token_rows import TokenRows, TrainTokens
from tt_ext.models.torchtune import loading
from tt_ext.models.torchtune.backbone import Backbone
from tt_ext.models.torchtune.identity import builder_identity
from tt_ext.models.torchtune.names import is_adapter
from tt_ext.models.torchtune.self_attention import SelfAttention
from tt_ext.models.torchtune.stock_attention import accept_documents
from tt_ext.models.torchtune.stock_checks import check_against_config
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.models.weights import HFWeights, Weights
from tt_ext.utils.execution_mode import ExecutionMode
from tt_ext.utils.logging import logger

_CHECKPOINTER_OF = {"model": "checkpointer", "teacher_model": "teacher_checkpointer"}


class Model:
    """Made on the meta device, which takes no memory and reads no weight. Then `load` it."""

    def __init__(self, config: Config, key: str, dtype: torch.dtype, frozen: bool = False) -> None:
        """It computes in `dtype`, and stores frozen weights so. Trained weights are always fp32."""
        self.config, self.key, self.dtype = config, key, dtype
        with set_default_dtype(dtype), torch.device("meta"):
            self.decoder = instantiate(key, getattr(config, key))
        self._adopt_attention()
        if adapters := get_adapter_params(self.decoder):
            set_trainable_params(self.decoder, adapters)
        self.has_adapters = bool(adapters)
        if frozen:
            self.decoder.requires_grad_(False)
        # In bf16, an update below 1/256 of a weight would be rounded away.
        for parameter in self.trained().values():
            parameter.data = parameter.data.float()
        self.train_tokens: TrainTokens = getattr(self.decoder, "train_tokens", None)  # as the config has it
        self.train_token_ids: list[int] = []  # Set it before `load`.
        self.weights = self._find_weights()
        self.size = sum(p.numel() for name, p in self.decoder.named_parameters() if not is_adapter(name))
        self.backbone = Backbone(self.decoder, dtype).train(not frozen)
        self.attention: AttentionFactory = PackedAttention

    @property
    def vocabulary(self) -> int:
        return self.decoder.tok_embeddings.weight.shape[0]

    def heads(self, dtype: torch.dtype) -> AttentionSpec:
        modules = [layer.attn for layer in self.decoder.layers]
        first, is_trained = modules[0], bool(self.trained())
        # torchtune's own module repeats the key heads before it attends.
        keys = first.num_kv_heads if isinstance(first, SelfAttention) else first.num_heads
        window = next((m.window for m in modules if getattr(m, "window", None)), None)
        return AttentionSpec(first.num_heads, keys, first.head_dim, dtype, is_trained, window)

    def identity(self) -> dict[str, Any]:
        """The settings that give the trained tensors their meaning, as JSON values under readable names."""
        return getattr(self.decoder, "identity", None) or builder_identity(getattr(self.config, self.key))

    def check_files(self) -> None:
        """Names, shapes and file sizes, from headers alone, of weights that are on this disk already."""
        if isinstance(self.weights, HFWeights) and self.weights.is_downloaded:
            loading.check_names_and_shapes(self.decoder, self.weights)

    def load(self, world: World, seed: int) -> None:
        loading.match_checkpoint(self.decoder, self.weights)
        self.prepare(world)
        offloaded = self.config.fsdp_cpu_offload and world.mesh is not None
        loading.load_weights(
            self.decoder, self.weights, torch.device("cpu") if offloaded else world.device, seed
        )
        self.weights.release()

    def prepare(self, world: World) -> None:
        """All of loading but the weights."""
        config = self.config
        if scheme := getattr(self.decoder, "quantize", None):
            quantize_layers(self.decoder, scheme)
        self._add_token_rows()
        self.backbone.offloading = config.enable_activation_offloading
        self.backbone.checkpointing = (
            config.enable_activation_checkpointing or config.enable_activation_offloading
        )
        loading.place_buffers(self.decoder, world.device)
        if config.compile:
            self.backbone.compile_layers()
        if world.mesh is not None:
            self.backbone.shard(world.mesh, config.fsdp_reshard_after_forward, config.fsdp_cpu_offload)

    def readout(self, batch: Batch, mode: ExecutionMode) -> HiddenStates:
        layout = (self.attention if mode.fast_attention else PackedAttention)(batch.lengths)
        return self.read_rows(batch.tokens, batch.positions, batch.loss_indices, batch.layout(layout), mode)

    def read_rows(
        self, tokens: Tensor, positions: Tensor, rows: Tensor, layout: PackedAttention, mode: ExecutionMode
    ) -> HiddenStates:
        return self.backbone.readout(self.backbone(tokens, positions, rows, layout, mode), mode)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.decoder.named_parameters() if p.requires_grad}

    def forget_training(self, seed: int) -> None:
        for name, parameter in self.trained().items():
            rows = shards.local(parameter)
            rows.copy_(loading.first_value(name, parameter, self.weights, rows.device, seed))
        loading.start_dora(self.decoder)

    def reduce_gradients(self, now: bool) -> None:
        """Adapters' gradients are small enough to wait, unsharded, for a step's last micro-batch."""
        if self.has_adapters and isinstance(self.backbone, FSDPModule):
            self.backbone.set_requires_gradient_sync(now)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.backbone.training
        self.backbone.eval()
        with torch.no_grad():
            yield
        self.backbone.train(was_training)
        # With no backward pass, nothing else puts the sharded parameters back.
        for module in self.backbone.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside `evaluating`: after one forward pass on every rank, each may run as many more as it likes."""
        units = [m for m in self.decoder.modules() if isinstance(m, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        with self.backbone.keeping_casts():
            yield
        for unit in units:
            unit.set_reshard_after_forward(self.config.fsdp_reshard_after_forward, recurse=False)

    def _add_token_rows(self) -> None:
        if not self.train_token_ids:
            return
        decoder, hidden_size = self.decoder, self.decoder.tok_embeddings.weight.shape[1]
        decoder.embedding_rows = TokenRows(self.train_token_ids, hidden_size)
        # A tied head shares the embeddings' rows, and LoRA on the head already trains each of its rows.
        if type(decoder.output) is nn.Linear:
            decoder.head_rows = TokenRows(self.train_token_ids, hidden_size)

    def _adopt_attention(self) -> None:
        name = getattr(self.config, self.key)["_component_"]
        if not isinstance(self.decoder, TransformerDecoder):
            raise UserError(
                f"{name} builds a {type(self.decoder).__name__}, but {self.key} must be a TransformerDecoder."
            )
        for layer in self.decoder.layers:
            attention = getattr(layer, "attn", layer)
            if not isinstance(attention, MultiHeadAttention):
                raise UserError(
                    f"{name} has {type(attention).__name__} layers, which cannot attend per document. "
                    "Use a model built on torchtune's MultiHeadAttention."
                )
            if not isinstance(attention, SelfAttention):
                accept_documents(attention)

    def _find_weights(self) -> Weights:
        key = _CHECKPOINTER_OF[self.key]
        block = getattr(self.config, key)
        if own := getattr(self.decoder, "pretrained", None):
            if block is not None:
                logger.info(
                    f"Weights: {self.key} loads {own.label} itself, so the '{key}' block is not used."
                )
            self.decoder.state_dict_check.remove()  # It is for stock recipes.
            return own
        if block is None:
            raise UserError(
                f"{self.key} names a builder that loads no weights. Add a '{key}' block, or use from_pretrained."
            )
        weights = CheckpointerWeights(key, block)
        check_against_config(self.decoder, weights, self.key)
        return weights

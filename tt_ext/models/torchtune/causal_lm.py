"""`CausalLM` for a torchtune `TransformerDecoder`, from `from_pretrained` or from one of torchtune's builders."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchtune.modules import MultiHeadAttention, TiedLinear, TransformerDecoder
from torchtune.modules.peft import get_adapter_params, set_trainable_params
from torchtune.training import set_default_dtype

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.blocks import ModelConfig
from tt_ext.config.components import instantiate
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models import flops, parallelize
from tt_ext.models.interface import Head, LoadOptions, ModelSpec
from tt_ext.models.loading import Devices
from tt_ext.models.lora import is_adapter
from tt_ext.models.quantize import quantize_blocks
from tt_ext.models.rounding import dither_master_weights
from tt_ext.models.settings import ModelSettings
from tt_ext.models.token_rows import TokenRows
from tt_ext.models.torchtune import loading
from tt_ext.models.torchtune.backbone import Backbone
from tt_ext.models.torchtune.export import export
from tt_ext.models.torchtune.identity import builder_identity
from tt_ext.models.torchtune.pretrained import build_pretrained
from tt_ext.models.torchtune.self_attention import SelfAttention
from tt_ext.models.torchtune.stock_attention import accept_packed_attention
from tt_ext.models.torchtune.stock_checks import check_against_config
from tt_ext.models.torchtune.stock_weights import CheckpointerWeights
from tt_ext.models.weights import HFWeights, Weights
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import Sharding, is_nf4, local, sharded_like
from tt_ext.runtime.world import World


class TorchtuneCausalLM:
    """The methods are documented on `CausalLM`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: torch.dtype,
        frozen: bool,
        settings: ModelSettings | None = None,
    ) -> None:
        """`settings` is the block's `model_settings`, if the caller has them. Otherwise the component is called."""
        self.config, self.key, self.dtype = config, config.key, dtype
        with set_default_dtype(dtype), torch.device("meta"):
            self.decoder = (
                build_pretrained(settings) if settings else instantiate(config.key, config.component)
            )
        self.module: nn.Module = self.decoder
        self._adopt_attention()
        adapters = get_adapter_params(self.decoder)
        if adapters and loading.attached_adapter(self.decoder) is None:
            set_trainable_params(self.decoder, adapters)
        if frozen:
            self.decoder.requires_grad_(False)
        # In bf16, an update below 1/256 of a weight would be rounded away.
        for parameter in self.trainable().values():
            parameter.data = parameter.data.float()
        self.weights = self._find_weights()
        self.spec = self._describe(has_adapters=bool(adapters))
        self.backbone = Backbone(self.decoder, dtype, config).train(not frozen)
        self.attention: AttentionFactory = PackedAttention
        self._sharding: Sharding | None = None

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.decoder.layers)

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        return self.backbone(batch.tokens, batch.positions, batch.loss_indices, attention, mode)

    def head(self, mode: ExecutionMode) -> Head:
        return self.backbone.head(mode)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.decoder.named_parameters() if p.requires_grad}

    def identity(self) -> dict[str, Any]:
        return getattr(self.decoder, "identity", None) or builder_identity(self.config.component)

    def check_files(self) -> None:
        if isinstance(self.weights, HFWeights) and self.weights.is_downloaded:
            loading.check_names_and_shapes(self.decoder, self.weights)

    def load(self, options: LoadOptions) -> None:
        world = options.world
        loading.match_checkpoint(self.decoder, self.weights)
        self.prepare(options)
        is_offloaded = self.config.fsdp_cpu_offload and self._sharding is not None
        devices = Devices(world.device, torch.device("cpu") if is_offloaded else world.device)
        loading.load_weights(self.decoder, self.weights, devices, options.seed)
        self.weights.release()
        dither_master_weights(self)

    def prepare(self, options: LoadOptions) -> None:
        self.attention = options.attention
        if scheme := getattr(self.decoder, "quantize", None):
            quantize_blocks(self.blocks(), scheme)
        adapter = loading.attached_adapter(self.decoder)
        if token_ids := sorted({*options.train_token_ids, *(adapter.token_ids if adapter else ())}):
            self._add_token_rows(token_ids)
        loading.place_buffers(self.decoder, options.world.device)
        self._sharding = sharding = parallelize.sharding_of(self.decoder, options.sharding)
        shards_frozen_with_hsdp = sharding and sharding.replicas > 1 and not sharding.replicates_frozen
        if shards_frozen_with_hsdp and any(map(is_nf4, self.decoder.parameters())):
            raise UserError(
                f"torchtune cannot shard the NF4 tensors of `{self.key}` under HSDP. "
                "Add frozen_weights=replicate, or fsdp_shard_size=null."
            )
        self.backbone.parallelize(sharding)

    def allocate(self) -> None:
        state = {}
        for name, parameter in self.decoder.named_parameters():
            if is_nf4(parameter):
                raise UserError(
                    f"The planner cannot simulate the NF4 tensors of `{self.key}`. Plan without quantize_base."
                )
            shard = torch.empty(local(parameter).shape, dtype=parameter.dtype)
            state[name] = sharded_like(parameter, shard)
        self.decoder.load_state_dict(state, strict=False, assign=True)

    def reset(self, seed: int) -> None:
        for name, parameter in self.trainable().items():
            shard = local(parameter)
            devices = Devices(shard.device, shard.device)
            shard.copy_(loading.initial_shard(self.decoder, name, self.weights, devices, seed))
        loading.init_dora(self.decoder)
        dither_master_weights(self)

    def set_gradient_sync(self, is_last_microbatch: bool) -> None:
        parallelize.set_gradient_sync(
            self.backbone, self._sharding, self.spec.has_adapters, is_last_microbatch
        )

    def evaluating(self) -> AbstractContextManager[None]:
        return parallelize.evaluating(self.backbone)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        with (
            parallelize.keeping_gathered(self.backbone, self._sharding, self.config),
            self.backbone.keeping_casts(),
        ):
            yield

    def export(
        self, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
    ) -> list[Path]:
        return export(self, self.config, tokenizer, trained_on_chats, output_dir, world)

    def _describe(self, has_adapters: bool) -> ModelSpec:
        decoder = self.decoder
        modules = [layer.attn for layer in decoder.layers]
        first, is_tt_ext_attention = modules[0], isinstance(modules[0], SelfAttention)
        # torchtune's own module repeats the KV heads before attention, and its RoPE table has a fixed length.
        num_kv_heads = first.num_kv_heads if is_tt_ext_attention else first.num_heads
        window = next((m.window for m in modules if getattr(m, "window", None)), None)
        is_trained = bool(self.trainable())
        vocab_size, hidden_size = decoder.tok_embeddings.weight.shape
        attention = AttentionSpec(
            first.num_heads, num_kv_heads, first.head_dim, self.dtype, is_trained, window
        )
        head = decoder.output.tied_module if isinstance(decoder.output, TiedLinear) else decoder.output
        windows = [getattr(module, "window", None) for module in modules]
        return ModelSpec(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_params=sum(p.numel() for name, p in decoder.named_parameters() if not is_adapter(name)),
            max_positions=decoder.max_seq_len,
            has_position_table=not is_tt_ext_attention,
            has_adapters=has_adapters,
            attention=attention,
            flops=flops.count(self.blocks(), head, attention, windows),
            train_tokens=getattr(decoder, "train_tokens", None),
        )

    def _add_token_rows(self, ids: Sequence[int]) -> None:
        decoder = self.decoder
        if not decoder.tok_embeddings.weight.requires_grad:
            decoder.embedding_rows = TokenRows(ids, self.spec.hidden_size)
        # A tied head shares the embeddings' rows, and LoRA on the head already trains each of its rows.
        if type(decoder.output) is nn.Linear and not decoder.output.weight.requires_grad:
            decoder.head_rows = TokenRows(ids, self.spec.hidden_size)

    def _adopt_attention(self) -> None:
        name = self.config.component["_component_"]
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
                accept_packed_attention(attention)

    def _find_weights(self) -> Weights:
        key, block = self.config.checkpointer_key, self.config.checkpointer
        if pretrained := getattr(self.decoder, "pretrained", None):
            if block is not None:
                logger.info(
                    f"Weights: {self.key} loads {pretrained.label} itself, so the '{key}' block is not used."
                )
            self.decoder.state_dict_check.remove()  # Only stock recipes load a state dict over these weights.
            return pretrained
        if block is None:
            raise UserError(
                f"{self.key} names a builder that loads no weights. Add a '{key}' block, or use from_pretrained."
            )
        weights = CheckpointerWeights(key, block)
        check_against_config(self.decoder, weights, self.key)
        return weights

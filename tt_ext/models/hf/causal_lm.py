"""`CausalLM` for any causal language model that transformers has."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.blocks import ModelConfig
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Tokenizer
from tt_ext.errors import UserError
from tt_ext.models import flops, parallelize
from tt_ext.models.adapters import AttachedAdapter
from tt_ext.models.hf import architecture, loading, passes
from tt_ext.models.hf.adapter_names import adapter_renaming, names_outside_text_model
from tt_ext.models.hf.backbone import Backbone
from tt_ext.models.hf.checkpoint import Checkpoint
from tt_ext.models.hf.decoding import OwnCacheDecoder
from tt_ext.models.hf.export import export
from tt_ext.models.hf.lora_targets import lora_targets
from tt_ext.models.hf.prequantized import check_prequantized, load_prequantized, quantization_of
from tt_ext.models.hf.probe import Probe
from tt_ext.models.interface import Decoder, Head, LoadOptions, ModelSpec
from tt_ext.models.loading import Devices
from tt_ext.models.lora import add_lora, is_adapter, lora_modules
from tt_ext.models.quantize import quantize_blocks
from tt_ext.models.rounding import dither_master_weights
from tt_ext.models.settings import ModelSettings
from tt_ext.models.token_rows import TokenRows
from tt_ext.models.weights import Weights
from tt_ext.runtime import sharding
from tt_ext.runtime.execution_mode import ExecutionMode, without_tf32
from tt_ext.runtime.hub import model_folder
from tt_ext.runtime.logging import logger
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World


class HFCausalLM:
    """The methods are documented on `CausalLM`."""

    backbone: Backbone  # from `prepare` on

    def __init__(self, config: ModelConfig, settings: ModelSettings, dtype: torch.dtype) -> None:
        self.config, self.settings, self.dtype = config, settings, dtype
        self.weights: Weights = settings.weights
        label = self.weights.label
        model_config = architecture.read_config(self.weights.folder, label)
        self.quantization = quantization_of(model_config)
        if self.quantization:
            check_prequantized(self.quantization, label, settings.frozen, settings.quantize)
            if settings.adapter is not None:
                raise settings.adapter.refusal(f"has the quantized base model {label}")
        self.model = model = architecture.build_on_meta(model_config, dtype, label)
        self.module: nn.Module = model
        self._checkpoint = Checkpoint(model, self.weights)
        self.weights.stored_name = self._stored_name  # type: ignore[method-assign]
        architecture.drop_other_modalities(model)
        self._blocks = architecture.find_blocks(model)
        self._base_names = list(model.state_dict())
        is_multimodal = model_config.get_text_config() is not model_config
        # Text never reaches these tensors of the adapter.
        self._unused_in_adapter = (
            names_outside_text_model(settings.adapter) if settings.adapter and is_multimodal else set()
        )
        self._loader = loading.Loader(self._checkpoint, self._add_adapters())
        if settings.frozen:
            model.requires_grad_(False)
        # In bf16, an update below 1/256 of a weight would be rounded away.
        for parameter in self.trainable().values():
            parameter.data = parameter.data.float()
        self.spec = self._describe()
        self.attention: AttentionFactory = PackedAttention
        self._sharding: Sharding | None = None
        self._can_pad = True
        self._sharded_over: World | None = None  # set while ranks must run the same number of passes
        self._router_loss: Tensor | None = None

    def blocks(self) -> Sequence[nn.Module]:
        return list(self._blocks.values())

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        limit = self.spec.max_packed_length
        packs = self.spec.can_pack and (limit is None or max(attention.lengths) <= limit)
        if self.spec.can_pack and limit is not None and self._sharded_over is not None:
            packs = all(self._sharded_over.gather(packs))
        with_router_loss = self.spec.router_loss_coef is not None and torch.is_grad_enabled()
        if packs:
            hidden, self._router_loss, _ = self.backbone(
                [passes.packed_pass(batch, attention)], mode, with_router_loss
            )
            return hidden
        documents, device = batch.documents, batch.tokens.device
        groups = passes.group_by_length([len(doc.tokens) for doc in documents], limit if self._can_pad else 0)
        # Each pass gathers the weights, so a rank with fewer passes adds empty ones.
        counts = [len(groups)] if self._sharded_over is None else self._sharded_over.gather(len(groups))
        groups += [[] for _ in range(max(1, *counts) - len(groups))]
        each_pass = [passes.padded_pass(documents, group, device, batch.running_rows) for group in groups]
        hidden, self._router_loss, _ = self.backbone(each_pass, mode, with_router_loss)
        return hidden.index_select(0, passes.batch_order(documents, groups, device))

    def take_router_loss(self) -> Tensor | None:
        loss, self._router_loss = self._router_loss, None
        return loss

    def own_cache_decoder(
        self, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> Decoder:
        return OwnCacheDecoder(self.backbone, prompts, mode, device)

    def head(self, mode: ExecutionMode) -> Head:
        return self.backbone.head(mode)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def identity(self) -> dict[str, Any]:
        return architecture.config_identity(self.weights.folder) | self.settings.identity()

    def check_files(self) -> None:
        if self.settings.weights.is_downloaded and not self.quantization:
            self._checkpoint.check(self._base_names, self._blocks)

    def load(self, options: LoadOptions) -> None:
        world = options.world
        if self.quantization:
            self._load_prequantized(options)
        else:
            self._checkpoint.check(self._base_names, self._blocks)
            if self.settings.adapter is not None and not self.settings.frozen:
                self._checkpoint.keep_for_export(self.settings.adapter, self._unused_in_adapter)
            embedding, head = architecture.embedding_and_head_names(self.model)
            if architecture.is_tied(self.model) and self._checkpoint.differ(
                f"{embedding}.weight", f"{head}.weight"
            ):
                architecture.untie_head(self.model)
            self.prepare(options)
            is_offloaded = self.config.fsdp_cpu_offload and self._sharding is not None
            storage = torch.device("cpu") if is_offloaded else world.device
            self._loader.load(Devices(world.device, storage), options.seed)
            self._sharded_over = world if self._sharding is not None else None
        self._probe(world)
        dither_master_weights(self)

    def prepare(self, options: LoadOptions) -> None:
        if self.quantization:
            # Its quantizer's modules can be neither sharded nor compiled.
            self._wrap(options)
            self.backbone.can_upcast = False
            return
        if options.world.size > 1 and not self.settings.frozen:
            architecture.check_ranks_train_same_weights(self.model, self.weights.label)
        if self.settings.quantize:
            quantize_blocks(self.blocks(), self.settings.quantize)
        adapter = self._loader.adapter
        if token_ids := sorted({*options.train_token_ids, *(adapter.token_ids if adapter else ())}):
            self._add_token_rows(token_ids)
        loading.place_buffers(self.model, options.world.device)
        self._wrap(options)
        is_fully_trained = not (self.settings.frozen or self.spec.has_adapters)
        self._sharding = parallelize.sharding_of(self.model, options.sharding)
        self.backbone.parallelize(self._sharding, is_fully_trained, self.spec.router_loss_coef is not None)

    def allocate(self) -> None:
        loading.assign_parameters(
            self.model, lambda _, p: torch.empty(sharding.local(p).shape, dtype=p.dtype)
        )
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            architecture.set_tensor(self.model, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        # The planner runs no probe, so it assumes the attention that the probe would choose.
        self.backbone.own_attention = "sdpa" if architecture.may_use_sdpa(self.model) else "eager"

    def reset(self, seed: int) -> None:
        self._loader.reset(self.trainable(), seed)
        dither_master_weights(self)

    def set_gradient_sync(self, is_last_microbatch: bool) -> None:
        parallelize.set_gradient_sync(
            self.backbone, self._sharding, self.spec.has_adapters, is_last_microbatch
        )

    def evaluating(self) -> AbstractContextManager[None]:
        return parallelize.evaluating(self.backbone)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        world, self._sharded_over = self._sharded_over, None
        try:
            with (
                parallelize.keeping_gathered(self.backbone, self._sharding, self.config),
                self.backbone.keeping_casts(),
            ):
                yield
        finally:
            self._sharded_over = world

    def export(
        self, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
    ) -> list[Path]:
        return export(self, self._checkpoint, self.config, tokenizer, trained_on_chats, output_dir, world)

    def _describe(self) -> ModelSpec:
        model, is_trained = self.model, bool(self.trainable())
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        max_positions, has_position_table = architecture.max_positions(model)
        seems_to_pack = architecture.seems_to_pack(model)
        attention = architecture.attention_spec(model, self.dtype, is_trained)
        text_config = architecture.text_config_of(model)
        windows = flops.attention_windows(text_config, attention.window, len(self._blocks))
        expert_share = flops.expert_share(text_config)
        return ModelSpec(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_params=sum(p.numel() for name, p in model.named_parameters() if not is_adapter(name)),
            max_positions=max_positions,
            has_position_table=has_position_table,
            has_adapters=is_trained and bool(lora_modules(model)),
            attention=attention,
            flops=flops.count(self.blocks(), model.get_output_embeddings(), attention, windows, expert_share),
            train_tokens=self.settings.train_tokens,
            can_pack=seems_to_pack,
            max_packed_length=architecture.max_packed_length(model),
            router_loss_coef=architecture.router_loss_coef(model) if is_trained else None,
        )

    def _add_adapters(self) -> AttachedAdapter | None:
        model, settings = self.model, self.settings
        embedding, head = architecture.embedding_and_head_names(model)
        if (adapter := settings.adapter) is not None:
            rename = self._checkpoint.adapter_name = adapter_renaming(adapter, self._blocks)
            embedding, head = rename(embedding), rename(head)
            if architecture.is_tied(model) and adapter.unties(embedding, head):
                architecture.untie_head(model)
                self.settings = settings.with_untied_head()
            return AttachedAdapter(
                adapter,
                model,
                rename,
                head,
                settings.frozen,
                settings.adapter_dropout,
                self._unused_in_adapter,
            )
        if settings.lora is not None:
            names = lora_targets(self._blocks, settings.lora_targets)
            if "output" in settings.lora_targets:
                if architecture.is_tied(model):
                    raise UserError(
                        "This model's head is tied to its embeddings. Set model.apply_lora_to_output=False."
                    )
                names.append(head)
            if not names:
                raise UserError(
                    f"LoRA finds nothing to adapt in {self.weights.label} for {sorted(settings.lora_targets)}. "
                    "Change model.lora_attn_modules or model.apply_lora_to_mlp, or set model.lora_rank=null."
                )
            add_lora(model, dict.fromkeys(names, settings.lora))
            logger.info(f"LoRA adapts {', '.join(sorted({name.rpartition('.')[2] for name in names}))}.")
        return None

    def _add_token_rows(self, ids: Sequence[int]) -> None:
        """Not for a matrix that is trained anyway. A tied head shares the embeddings' rows."""
        model = self.model
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if not embedding.weight.requires_grad:
            model.embedding_rows = TokenRows(ids, embedding.weight.shape[1])
        if not (architecture.is_tied(model) or head.weight.requires_grad or hasattr(head, "lora_a")):
            model.head_rows = TokenRows(ids, self.spec.hidden_size)

    def _wrap(self, options: LoadOptions) -> None:
        if options.world.device.type == "cpu":
            logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_not_advice_for_gpus)
        self.attention = options.attention
        self.backbone = Backbone(
            self.model, self.blocks(), self.dtype, self.spec.attention.head_dim, self.config
        )
        self.backbone.train(not self.settings.frozen)

    def _load_prequantized(self, options: LoadOptions) -> None:
        weights = self.settings.weights
        folder = model_folder(weights.label, weights=True, revision=weights.revision)
        arguments = (type(self.model), folder, weights.label, self.dtype, options.world.device)
        self.module = self.model = load_prequantized(*arguments, attn_implementation="eager")
        architecture.drop_other_modalities(self.model)
        self._blocks = architecture.find_blocks(self.model)
        self.prepare(options)

    def _probe(self, world: World) -> None:
        label = self.weights.name
        mode = ExecutionMode(precision="fp16" if self.dtype == torch.float16 else "stored")
        with self.evaluating(), without_tf32(), world.watchdog.phase("checking a model"):
            obstacle, self._can_pad, has_own_cache = Probe(self.backbone, self.spec, label, mode, world).run()
        self.spec = replace(self.spec, can_pack=obstacle is None, has_own_cache=has_own_cache)
        if obstacle is not None:
            logger.info(
                f"{label} runs each document apart, with transformers' {self.backbone.own_attention} attention, "
                f"because {obstacle}. That is exact, but slower than packing."
            )
        else:
            limit = self.spec.max_packed_length
            longer = (
                "" if limit is None else f" A batch with a document over {limit:,} tokens runs each apart."
            )
            logger.info(
                f"{label} runs on transformers' modules. Packed, it matches its own forward pass.{longer}"
            )

    def _stored_name(self, name: str) -> str:
        """For `unlearned_tokens`, which asks for the embeddings and the head by torchtune's names."""
        embedding, head = architecture.embedding_and_head_names(self.model)
        own_name = {"tok_embeddings.weight": f"{embedding}.weight", "output.weight": f"{head}.weight"}[name]
        source = self._checkpoint.sources.get(own_name)
        return own_name if source is None else source.stored[0][0]


def _is_not_advice_for_gpus(record: logging.LogRecord) -> bool:
    """transformers asks for kernel libraries for recurrent layers even on the CPU, where those cannot run."""
    return "is falling back to its reference PyTorch implementation" not in record.getMessage()

"""transformers' own forward pass, run up to, but not through, the head."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from tt_ext.attention.packed import PackedAttention
from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.config.blocks import ModelConfig
from tt_ext.data.batch import Batch
from tt_ext.models import parallelize
from tt_ext.models.backbone import Backbone, Decoder, ModelSpec, Root
from tt_ext.models.hf.architecture import (
    may_use_sdpa,
    parts_without_router,
    stays_fp32,
    text_config_of,
)
from tt_ext.models.hf.attention import PACKED, attending_with
from tt_ext.models.hf.passes import (
    OwnCacheDecoder,
    Pass,
    PassOutput,
    batch_order,
    group_by_length,
    packed_pass,
    padded_pass,
)
from tt_ext.models.hf.probe import Probe
from tt_ext.models.hf.recurrent import PackedDocuments, RecurrentLayers
from tt_ext.models.loading import set_tensor
from tt_ext.models.lora import TRAINED_SCALES, is_adapter
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime.execution_mode import ExecutionMode, Precision, computing_on, without_tf32
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_PLACEHOLDER = torch.empty(0, device="cpu")


class TransformersRoot(Root):
    """It replaces the `forward` of the blocks, the recurrent layers and the head, and leaves all names alone."""

    def __init__(self, backbone: Backbone, config: ModelConfig, spec: ModelSpec) -> None:
        super().__init__(backbone, config, spec)
        model, blocks = backbone.module, backbone.blocks()
        self.own_attention = "eager"  # the implementation for passes that are not packed
        self.can_pad = True  # whether documents may be the rows of one padded batch
        self.can_upcast = not backbone.quantization  # A quantization library's weights cannot be cast.
        self.stand_in_logits: Tensor | None = None  # [vocab_size]; zeros unless the probe sets it
        self._head_inputs: list[Tensor] = []

        head = model.get_output_embeddings()
        self._head_forward, head.forward = head.forward, self._record_head_input
        self._trained_names = {id(m): _trained_names(m) for m in (model, head, *blocks)}
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        # For fp32, a frozen embedding is looked up first and cast afterwards, which is far less to cast.
        frozen = [embedding for embedding in embeddings if not embedding.weight.requires_grad]
        inner = {id(m) for part in (head, *frozen, *blocks) for m in part.modules()}
        self._outer_names = [
            name
            for prefix, module in model.named_modules()
            if id(module) not in inner
            for name, _ in module.named_parameters(prefix, recurse=False)
        ]
        for embedding in embeddings:
            embedding.register_forward_hook(self._finish_embedding)
        # Dynamic RoPE keeps the frequencies of the longest sequence that it has seen.
        self._dynamic_ropes = [
            (module, dict(vars(module)), dict(module.named_buffers(recurse=False)))
            for module in model.modules()
            if "dynamic" in str(getattr(module, "rope_type", ""))
        ]
        self.recurrent = RecurrentLayers(blocks)
        compiles = config.compile and not backbone.quantization
        self._has_auto_experts = compiles and text_config_of(model)._experts_implementation == "auto"
        for block in () if backbone.quantization else blocks:
            if compiles:
                # transformers records router logits with a hook, which would compile anew for every layer.
                parts = [block] if spec.router_loss_coef is None else parts_without_router(block)
                self._compile([part for part in parts if part not in self.recurrent.layers])
            block.forward = partial(self._run_block, block, block.forward)

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        limit = self.spec.max_packed_length
        packs = self.spec.can_pack and (limit is None or max(attention.lengths) <= limit)
        if self.spec.can_pack and limit is not None and self.sharded_over is not None:
            packs = all(self.sharded_over.gather(packs))
        with_router_loss = self.spec.router_loss_coef is not None and torch.is_grad_enabled()
        if packs:
            hidden, self.router_loss, _ = self([packed_pass(batch, attention)], mode, with_router_loss)
            return hidden
        documents, device = batch.documents, batch.tokens.device
        groups = group_by_length([len(doc.tokens) for doc in documents], limit if self.can_pad else 0)
        # Each pass gathers the weights, so a rank with fewer passes adds empty ones.
        counts = [len(groups)] if self.sharded_over is None else self.sharded_over.gather(len(groups))
        groups += [[] for _ in range(max(1, *counts) - len(groups))]
        passes = [padded_pass(documents, group, device, batch.running_rows) for group in groups]
        hidden, self.router_loss, _ = self(passes, mode, with_router_loss)
        return hidden.index_select(0, batch_order(documents, groups, device))

    def forward(
        self, passes: Sequence[Pass], mode: ExecutionMode, with_router_loss: bool = False
    ) -> PassOutput:
        self._mode, hidden, router_logits = mode, [], []
        for one in passes:
            documents = None if one.batch is None else PackedDocuments.of(one.batch)
            with one.while_running(), self.recurrent.running(documents, mode.fast_attention):
                output = self._run_model(one, with_router_loss)
            if [x.shape[:-1] for x in self._head_inputs] != [one.tokens.shape]:
                raise ValueError("the head does not get one hidden state for each token")
            hidden.append(self._head_inputs.pop().flatten(0, 1).index_select(0, one.output_indices))
            if with_router_loss and len(one.real_indices):
                by_layer = (logits.flatten(0, -2) for logits in output.router_logits)
                router_logits.append([logits.index_select(0, one.real_indices) for logits in by_layer])
        router_loss = self._router_loss(router_logits) if router_logits else None
        return PassOutput(torch.cat(hidden).to(self._activation_dtype(mode)), router_loss, output)

    def own_cache_decoder(
        self, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> Decoder:
        return OwnCacheDecoder(self, prompts, mode, device)

    def fsdp_units(self) -> list[nn.Module]:
        # Blocks that share weights with each other stay in the root.
        uses = Counter(id(p) for _, p in self.module.named_parameters(remove_duplicate=False))
        return [
            block for block in self.backbone.blocks() if all(uses[id(p)] == 1 for p in block.parameters())
        ]

    def probe(self, world: World) -> None:
        with parallelize.evaluating(self), without_tf32(), world.watchdog.phase("checking a model"):
            obstacle, self.can_pad, has_own_cache, boundary_fault = Probe(self, world).run()
        self.spec = replace(self.spec, can_pack=obstacle is None, has_own_cache=has_own_cache)
        label, limit = self.backbone.settings.weights.name, self.spec.max_packed_length
        if obstacle is not None:
            logger.info(
                f"{label} runs its documents unpacked, with transformers' {self.own_attention} attention, "
                f"because {obstacle}. That is exact, but slower."
            )
        else:
            longer = "" if limit is None else f" A batch with a document over {limit:,} tokens is not packed."
            logger.info(
                f"{label} runs on transformers' modules. Packed, it matches its own forward pass.{longer}"
            )
        if obstacle is None and boundary_fault is not None:
            logger.info(
                "Its recurrent layers run each document as a row of its own. Given the document boundaries, "
                f"{boundary_fault}."
            )
        elif obstacle is None and self.recurrent.layers:
            logger.info("Its recurrent layers give their kernels the document boundaries.")

    def skip_probe(self) -> None:
        # Buffers that the checkpoint stores have no memory yet.
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            set_tensor(self.module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
        self.own_attention = "sdpa" if may_use_sdpa(self.module) else "eager"

    def _projection(self) -> tuple[Callable[[Tensor], Tensor], dict[str, Tensor]]:
        head = self.backbone.head_module()
        casts = self._casts(head, None, "stored")
        return partial(_call_with, head, self._head_forward, casts), casts

    def _stays_fp32(self, name: str) -> bool:
        """Adapters do, as in PEFT, and so do frozen weights that transformers loads in fp32."""
        is_kept = not self.module.get_parameter(name).requires_grad and stays_fp32(
            self.module, name, self.dtype
        )
        return (
            is_kept or (is_adapter(name) and not name.endswith(TRAINED_SCALES)) or super()._stays_fp32(name)
        )

    def _run_model(self, one: Pass, with_router_loss: bool) -> Any:
        model, mode, device = self.module, self._mode, one.tokens.device
        self._head_inputs = []
        self._reset_dynamic_rope(device)
        # It stays set after the pass, because activation checkpointing runs the blocks again.
        implementation = self.own_attention if one.attention is None else PACKED
        for config in (model.config, text_config_of(model)):
            config._attn_implementation = implementation
        if self._has_auto_experts:
            # "auto" reads the GPU's properties to choose, and Dynamo prints a page of warnings as it traces that.
            text_config_of(model)._experts_implementation = "grouped_mm" if mode.compile else "auto"
        inputs: dict[str, Any] = {"input_ids": one.tokens, "use_cache": False, "return_dict": True}
        if with_router_loss or getattr(text_config_of(model), "output_router_logits", False):
            inputs["output_router_logits"] = with_router_loss
        casts, head_dim = self._casts(model, self._outer_names, mode.precision), self.spec.attention.head_dim
        with (
            nullcontext() if one.attention is None else attending_with(one.attention, head_dim, device),
            nullcontext() if mode.precision == "stored" else computing_on(mode, device),
        ):
            return _call_with(model, model, casts, **(inputs | one.inputs))

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing calls `run` again after the pass has ended.
        mode, fp8, documents = self._mode, self.backbone.fp8, self.recurrent.documents
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]

        def run(*_tensors: Tensor) -> Any:
            given = iter(_tensors)
            new_args = [next(given) if isinstance(x, Tensor) else x for x in args]
            new_kwargs = {name: next(given) if isinstance(x, Tensor) else x for name, x in kwargs.items()}
            casts = self._casts(block, None, mode.precision)
            with (
                computing_on(mode, _tensors[0].device),
                fp8.following(mode),
                without_cudnn_attention(),
                self.recurrent.running(documents, mode.fast_attention),
            ):
                return _call_with(block, forward, casts, *new_args, **new_kwargs)

        # `run` must not hold the tensors, or offloading them would free nothing.
        args = tuple(_PLACEHOLDER if isinstance(x, Tensor) else x for x in args)
        kwargs = {name: _PLACEHOLDER if isinstance(x, Tensor) else x for name, x in kwargs.items()}
        return parallelize.run_block(run, tensors, self.config, mode)

    def _casts(
        self, module: nn.Module, names: Iterable[str] | None, precision: Precision
    ) -> dict[str, Tensor]:
        """Copies of those of `names`, or of all parameters, that run in another dtype than they are stored in."""
        if self.dtype == torch.float32 or not self.can_upcast:
            return {}
        if self._kept_casts is not None and module in self._kept_casts:
            return self._kept_casts[module]
        parameters, casts = dict(module.named_parameters(remove_duplicate=False)), {}
        for name in parameters if names is None else names:
            parameter = parameters[name]
            # Under autocast the residual stream is fp32, and the CPU's norms need weights of that dtype.
            if precision == "fp32" or (precision == "fp16" and parameter.dim() == 1):
                casts[name] = parameter.float() if parameter.is_floating_point() else parameter
            elif name in self._trained_names[id(module)]:
                casts[name] = parameter.to(self.dtype)  # Autograd accumulates its gradient in fp32.
        casts = {name: cast for name, cast in casts.items() if cast is not parameters[name]}
        if self._kept_casts is not None and precision != "fp32":
            self._kept_casts[module] = casts
        return casts

    def _activation_dtype(self, mode: ExecutionMode) -> torch.dtype:
        """The residual stream is what outgrows fp16 first, so under autocast it is fp32."""
        return self.dtype if mode.precision == "stored" or not self.can_upcast else torch.float32

    def _finish_embedding(self, embedding: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        output = output.to(self._activation_dtype(self._mode))
        token_rows: TokenRows | None = getattr(self.module, "embedding_rows", None)
        if token_rows is None or embedding is not self.module.get_input_embeddings():
            return output
        # Gemma's embedding module scales its rows.
        extra = token_rows.add_to_embeddings(torch.zeros_like(output), args[0])
        return output + extra * getattr(embedding, "embed_scale", 1)

    def _record_head_input(self, hidden: Tensor) -> Tensor:
        """Returns logits for one token only. The loss applies the real head, a chunk at a time."""
        self._head_inputs.append(hidden)
        if self.stand_in_logits is not None:
            return self.stand_in_logits.clone()[None, None]
        return hidden.new_zeros(1, 1, len(self.module.get_output_embeddings().weight))

    def _router_loss(self, by_pass: list[list[Tensor]]) -> Tensor:
        """The load balancing loss of the model's own source file, which the probe checks."""
        model = self.module
        by_layer = tuple(torch.cat(parts) for parts in zip(*by_pass, strict=True))
        load_balancing_loss = sys.modules[type(model).__module__].load_balancing_loss_func
        return load_balancing_loss(by_layer, model.num_experts, model.num_experts_per_tok)

    def _reset_dynamic_rope(self, device: torch.device) -> None:
        for module, attributes, buffers in self._dynamic_ropes:
            for name in [
                name for name in vars(module) if name.endswith(("seq_len_cached", "attention_scaling"))
            ]:
                setattr(module, name, attributes.get(name, module.original_max_seq_len))
            for name, buffer in buffers.items():
                setattr(module, name, buffer.to(device))


def _trained_names(module: nn.Module) -> set[str]:
    """Without adapters, which cast their own weights."""
    named = module.named_parameters(remove_duplicate=False)
    return {name for name, p in named if p.requires_grad and not is_adapter(f".{name}")}


class _Caller(nn.Module):
    """Lets `functional_call` replace a module's parameters for a function other than the module's own call."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.inner, self.forward = module, partial(function)


def _call_with(
    module: nn.Module, function: Callable[..., Any], casts: Mapping[str, Tensor], /, *args: Any, **kwargs: Any
) -> Any:
    if not casts:
        return function(*args, **kwargs)
    replaced = {f"inner.{name}": tensor for name, tensor in casts.items()}
    return functional_call(_Caller(module, function), replaced, args, kwargs, tie_weights=False)

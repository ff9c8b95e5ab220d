"""transformers' own forward pass, run up to, but not through, the head."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from tt_ext.attention.sdpa import without_cudnn_attention
from tt_ext.config.blocks import ModelConfig
from tt_ext.models import parallelize
from tt_ext.models.fp8 import Fp8Layers
from tt_ext.models.hf.architecture import is_tied, parts_without_router, text_config_of
from tt_ext.models.hf.attention import PACKED, attending_with
from tt_ext.models.hf.passes import Pass
from tt_ext.models.interface import Head, scale_and_cap
from tt_ext.models.lora import is_adapter
from tt_ext.models.token_rows import TokenRows
from tt_ext.runtime.execution_mode import ExecutionMode, Precision, computing_on
from tt_ext.runtime.sharding import Sharding


class BackboneOutput(NamedTuple):
    hidden: Tensor  # [n, hidden_size]: what the model gave its head, at each pass's `output_indices`
    router_loss: Tensor | None  # over all passes' real tokens
    model_output: Any  # of the last pass, with `Backbone.stand_in_logits` in place of the head's


class Backbone(nn.Module):
    """FSDP's root. It replaces the `forward` of each block and of the head, and leaves all names as they are.

    Trained parameters are fp32 master weights, and each module runs on copies in `dtype`. When a sharded
    model is trained in full, FSDP2 makes those copies. Otherwise `_casts` does.
    """

    def __init__(
        self, model: Any, blocks: Sequence[nn.Module], dtype: torch.dtype, head_dim: int, config: ModelConfig
    ) -> None:
        super().__init__()
        self.model, self.blocks, self.dtype = model, list(blocks), dtype
        self.head_dim, self.config = head_dim, config
        self.own_attention = "eager"  # the implementation for passes that are not packed
        self.logit_scale = 1.0
        self.soft_cap: float | None = None
        self.can_upcast = True  # False if a quantization library owns the weights.
        self.stand_in_logits: Tensor | None = None  # [vocab_size]; zeros unless the probe sets it
        self._mode, self._fp8 = ExecutionMode(), Fp8Layers()
        self._head_inputs: list[Tensor] = []
        self._kept_casts: dict[nn.Module, dict[str, Tensor]] | None = None

        head = model.get_output_embeddings()
        self._head_forward, head.forward = head.forward, self._record_head_input
        self._trained_names = {id(m): _trained_names(m) for m in (model, head, *blocks)}
        self._has_auto_experts = False  # whether the blocks are compiled, with experts_implementation="auto"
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

    def forward(
        self, passes: Sequence[Pass], mode: ExecutionMode, with_router_loss: bool = False
    ) -> BackboneOutput:
        self._mode, hidden, router_logits = mode, [], []
        for one in passes:
            with one.announced():
                output = self._run_model(one, with_router_loss)
            if [x.shape[:-1] for x in self._head_inputs] != [one.tokens.shape]:
                raise ValueError("the head does not get one hidden state for each token")
            hidden.append(self._head_inputs.pop().flatten(0, 1).index_select(0, one.output_indices))
            if with_router_loss and len(one.real_indices):
                by_layer = (logits.flatten(0, -2) for logits in output.router_logits)
                router_logits.append([logits.index_select(0, one.real_indices) for logits in by_layer])
        router_loss = self._router_loss(router_logits) if router_logits else None
        return BackboneOutput(torch.cat(hidden).to(self._activation_dtype(mode)), router_loss, output)

    def head(self, mode: ExecutionMode) -> Head:
        """Its weights are cast once here, for all chunks of the loss."""
        head, scale, soft_cap = self.model.get_output_embeddings(), self.logit_scale, self.soft_cap
        casts = self._casts(head, None, "stored")
        weights = dict(head.named_parameters()) | casts
        token_rows: TokenRows | None = getattr(self.model, "head_rows", None)
        if is_tied(self.model):
            token_rows = getattr(self.model, "embedding_rows", None)

        def logits(chunk: Tensor) -> Tensor:
            with computing_on(mode, chunk.device):
                if mode.precision == "stored":
                    chunk = chunk.to(weights["weight"].dtype)  # Some models keep their head in fp32.
                out = _call_with(head, self._head_forward, casts, chunk)
                if token_rows is not None:
                    out = token_rows.add_to_logits(out, chunk)
            return scale_and_cap(out, scale, soft_cap)

        used = [*weights.values(), *(() if token_rows is None else token_rows.parameters())]
        trainable = [tensor for tensor in used if tensor.requires_grad]
        return Head(logits, weights["weight"], weights.get("bias"), trainable, scale, soft_cap)

    @contextmanager
    def keeping_casts(self) -> Iterator[None]:
        """For sampling, which would otherwise cast every trained weight again for each token."""
        self._kept_casts = {}
        try:
            yield
        finally:
            self._kept_casts = None

    def parallelize(self, sharding: Sharding | None, is_fully_trained: bool, has_router_loss: bool) -> None:
        self._fp8.convert(self.model, self.blocks, self.config, sharding)
        self._has_auto_experts = (
            self.config.compile and text_config_of(self.model)._experts_implementation == "auto"
        )
        for block in self.blocks:
            if self.config.compile:
                # transformers records router logits with a hook, which would compile anew for every layer.
                for part in parts_without_router(block) if has_router_loss else [block]:
                    part.forward = partial(
                        self._run_compiled, part.forward, parallelize.compiled(part.forward)
                    )
            block.forward = partial(self._run_block, block, block.forward)
        if sharding is not None:
            # Blocks that share weights with each other stay in the root.
            uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
            units = [block for block in self.blocks if all(uses[id(p)] == 1 for p in block.parameters())]
            # FSDP's cast would also reach the packed weights of QLoRA, and so is for full training only.
            cast_to = self.dtype if is_fully_trained and self.dtype != torch.float32 else None
            parallelize.shard(self, units, sharding, self.config, cast_to)

    def _run_model(self, one: Pass, with_router_loss: bool) -> Any:
        model, mode, device = self.model, self._mode, one.tokens.device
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
        casts = self._casts(model, self._outer_names, mode.precision)
        with (
            nullcontext() if one.attention is None else attending_with(one.attention, self.head_dim, device),
            nullcontext() if mode.precision == "stored" else computing_on(mode, device),
        ):
            return _call_with(model, model, casts, **(inputs | one.inputs))

    def _run_compiled(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return (compiled if self._mode.compile else eager)(*args, **kwargs)

    def _run_block(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        config, mode = self.config, self._mode
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]

        def run(*_tensors: Tensor) -> Any:
            given = iter(_tensors)
            new_args = [next(given) if isinstance(x, Tensor) else x for x in args]
            new_kwargs = {name: next(given) if isinstance(x, Tensor) else x for name, x in kwargs.items()}
            casts = self._casts(block, None, mode.precision)
            with computing_on(mode, _tensors[0].device), self._fp8.following(mode), without_cudnn_attention():
                return _call_with(block, forward, casts, *new_args, **new_kwargs)

        # `run` must not hold the tensors, or offloading them would free nothing.
        args = tuple(_PLACEHOLDER if isinstance(x, Tensor) else x for x in args)
        kwargs = {name: _PLACEHOLDER if isinstance(x, Tensor) else x for name, x in kwargs.items()}
        is_asked = config.enable_activation_checkpointing or config.enable_activation_offloading
        if not (torch.is_grad_enabled() and (is_asked or mode.needs_checkpointing)):
            return run(*tensors)
        with parallelize.offloading_activations(config, tensors[0].device):
            return checkpoint(run, *tensors, use_reentrant=False)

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
        token_rows: TokenRows | None = getattr(self.model, "embedding_rows", None)
        if token_rows is None or embedding is not self.model.get_input_embeddings():
            return output
        # Gemma's embedding module scales its rows.
        extra = token_rows.add_to_embeddings(torch.zeros_like(output), args[0])
        return output + extra * getattr(embedding, "embed_scale", 1)

    def _record_head_input(self, hidden: Tensor) -> Tensor:
        """Returns logits for one token only. The loss applies the real head, a chunk at a time."""
        self._head_inputs.append(hidden)
        if self.stand_in_logits is not None:
            return self.stand_in_logits.clone()[None, None]
        return hidden.new_zeros(1, 1, len(self.model.get_output_embeddings().weight))

    def _router_loss(self, by_pass: list[list[Tensor]]) -> Tensor:
        """The load balancing loss of the model's own source file, which the probe checks."""
        model = self.model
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


_PLACEHOLDER = torch.empty(0, device="cpu")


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

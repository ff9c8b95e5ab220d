"""What differs between torchtune's modules and transformers': the three classes that each of them implements.

A `Backbone` is the model's modules, its `Checkpoint` maps their tensors to the files and back, and its `Root` runs
them. `CausalLM` does everything else, in the same way for both.
"""

import abc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torchtune.modules.peft import get_adapter_params

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.blocks import ModelConfig
from tt_ext.data.batch import Batch
from tt_ext.models import flops, parallelize
from tt_ext.models.adapters import AdapterNaming, AttachedAdapter, PeftAdapter
from tt_ext.models.fp8 import Fp8Layers
from tt_ext.models.lora import is_adapter, plain_linear
from tt_ext.models.quantize import quantizer_of
from tt_ext.models.settings import ModelSettings
from tt_ext.models.shared_adapters import SharedAdapters
from tt_ext.models.token_rows import TokenRows, TrainTokens
from tt_ext.runtime.execution_mode import ExecutionMode, computing_on
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World

NamedTensors = Iterator[tuple[str, Tensor]]
Merged = Callable[
    [str, torch.dtype], Tensor
]  # from a parameter's name to all of it, with its adapter merged in


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before any weight loads."""

    vocab_size: int  # the head's outputs, padding included
    hidden_size: int
    num_params: int  # without adapters
    max_positions: int
    has_position_table: bool  # If so, a document longer than `max_positions` cannot run at all.
    has_adapters: bool  # that are trained
    attention: AttentionSpec
    flops: flops.ModelFlops
    train_tokens: TrainTokens = None  # as the config has it
    # For transformers' modules this is an estimate until `load` has compared with the model's own forward pass.
    can_pack: bool = True
    has_recurrent_layers: bool = False  # or convolutions: layers that mix tokens, and are not attention
    has_own_cache: bool = False  # If so, a model without `can_use_kv_cache` samples with `own_cache_decoder`.
    max_packed_length: int | None = None  # A batch with a longer document runs unpacked.
    router_loss_coef: float | None = None  # set for a mixture-of-experts student that has a router loss

    @property
    def can_use_kv_cache(self) -> bool:
        """Our sampler's cache is an attention back end, so it holds no recurrent layer's state."""
        return self.can_pack and not self.has_recurrent_layers


@dataclass(frozen=True)
class LoadOptions:
    world: World
    attention: AttentionFactory = PackedAttention
    seed: int = 0  # for the adapters' initial values
    train_token_ids: Sequence[int] = ()  # tokens whose embedding and head rows are trained beside LoRA
    sharding: Sharding | None = None  # None for a single process with no launcher


@dataclass(frozen=True)
class Head:
    """The output projection. Under FSDP2 it is valid only after a forward pass, which gathers it.

    `logits` computes soft_cap * tanh(scale * linear(hidden, weight, bias) / soft_cap).
    """

    logits: Callable[[Tensor], Tensor]  # [n, hidden_size] to new logits [n, vocab_size]
    weight: Tensor  # [vocab_size, hidden_size], without a student's adapter
    bias: Tensor | None
    trainable: Sequence[Tensor]  # all that `logits` uses and that needs a gradient
    scale: float = 1.0
    soft_cap: float | None = None


def scale_and_cap(logits: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    if soft_cap is not None:
        return torch.tanh(logits * (scale / soft_cap)) * soft_cap
    return logits if scale == 1 else logits * scale


class Decoder(Protocol):
    """Extends sequences a token at a time. `start` and `append` return each one's last hidden state."""

    def start(self) -> Tensor: ...

    def keep(self, slots: list[int]) -> None:
        """Drops the other sequences."""

    def append(self, tokens: Tensor) -> Tensor: ...


class Checkpoint(Protocol):
    """The pretrained tensors, under the names that the backbone's modules give them."""

    def check(self) -> None:
        """Refuses files whose names or shapes differ from the model's. It reads only their headers."""

    def has(self, name: str) -> bool: ...

    def stored_name(self, name: str) -> str:
        """What the files call this tensor."""

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A slice of dim 0. A head that the files tie to the embeddings is read from those."""

    def release(self) -> None:
        """Frees any memory that reading took."""

    def adapter_naming(self, adapter: PeftAdapter) -> AdapterNaming: ...

    def final_tensors(self, merged: Merged, dtype: torch.dtype, world: World) -> NamedTensors:
        """The trained model, in the names and layout of a Hugging Face checkpoint."""

    def final_name(self, name: str) -> str | None:
        """What `final_tensors` calls this tensor. None if it splits, joins or reshapes it."""

    def ties_word_embeddings(self) -> bool:
        """For the config.json that goes with `final_tensors`."""

    def peft_tensors(self, trained: NamedTensors) -> NamedTensors:
        """In the names and layout of the transformers model."""

    def peft_target(self, module_name: str) -> str:
        """What adapter_config.json calls this module."""


class Backbone(abc.ABC):
    """A decoder's modules. They are built on the meta device."""

    name: ClassVar[str]  # Checkpoints store it.
    checkpoint: Checkpoint
    embedding_name: str
    head_name: str
    # The `quantization_config` of a checkpoint that is quantized already, which only `load_quantized` can read.
    quantization: dict[str, Any] | None = None
    may_dither = True  # See `dither_master_weights`.

    def __init__(self, module: nn.Module, settings: ModelSettings, dtype: torch.dtype) -> None:
        self.module: Any = module
        self.settings, self.dtype = settings, dtype
        self.adapter: AttachedAdapter | None = None  # the PEFT adapter that `source` names, once it is put on
        self.shared_adapters, self.fp8 = SharedAdapters(), Fp8Layers()

    @abc.abstractmethod
    def blocks(self) -> list[nn.Module]: ...

    @abc.abstractmethod
    def is_tied(self) -> bool:
        """Whether the head's weight is that of the embeddings."""

    @abc.abstractmethod
    def untie_head(self) -> None: ...

    @abc.abstractmethod
    def lora_targets(self, targets: Collection[str]) -> list[str]:
        """The names of the modules that `ModelSettings.lora_targets` stands for."""

    @abc.abstractmethod
    def describe(self) -> ModelSpec:
        """Call it before quantizing, which changes the shapes."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def wrap(self, config: ModelConfig, spec: ModelSpec, world: World) -> "Root":
        """Call it after the converters."""

    def load_quantized(self, device: torch.device) -> None:
        raise NotImplementedError

    def head_module(self) -> Any:
        """The module that holds the head's weight."""
        return self.module.get_submodule(self.head_name)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}

    def has_adapters(self) -> bool:
        return any(p.requires_grad for p in get_adapter_params(self.module).values())

    def token_rows(self) -> dict[str, TokenRows]:
        """By the name of the module whose rows they change."""
        names = {self.embedding_name: "embedding_rows", self.head_name: "head_rows"}
        return {
            owner: getattr(self.module, name) for owner, name in names.items() if hasattr(self.module, name)
        }

    def _spec(
        self,
        attention: AttentionSpec,
        windows: Sequence[int | None],
        expert_share: float = 1.0,
        **fields: Any,
    ) -> ModelSpec:
        """`fields` are those of `ModelSpec` that only the subclass knows."""
        head = self.head_module()
        vocab_size, hidden_size = head.weight.shape
        return ModelSpec(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_params=sum(p.numel() for name, p in self.module.named_parameters() if not is_adapter(name)),
            has_adapters=self.has_adapters(),
            attention=attention,
            flops=flops.count(self.blocks(), head, attention, windows, expert_share),
            train_tokens=self.settings.train_tokens,
            **fields,
        )


class Root(nn.Module, abc.ABC):
    """Runs a backbone up to its head, which the loss applies. It is FSDP's root, and keeps the head gathered.

    Trained parameters are fp32 master weights, and each module runs on copies in `dtype`. FSDP2 makes those copies
    where `fsdp_dtype` allows it. Otherwise the root does, or an adapter casts its own.
    """

    def __init__(self, backbone: Backbone, config: ModelConfig, spec: ModelSpec) -> None:
        super().__init__()
        self.backbone, self.config, self.spec = backbone, config, spec
        self.module: Any = backbone.module
        self.dtype = backbone.dtype
        self.has_master_weights = any(p.dtype != self.dtype for p in backbone.trainable().values())
        self.logit_scale = 1.0
        self.soft_cap: float | None = None
        self.router_loss: Tensor | None = None  # of the last `hidden_states`
        self.sharded_over: World | None = None  # set while ranks must run the same number of passes
        self._mode = ExecutionMode()
        self._kept_casts: dict[nn.Module, dict[str, Tensor]] | None = None

    @abc.abstractmethod
    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor: ...

    @abc.abstractmethod
    def fsdp_units(self) -> list[nn.Module]:
        """The modules that are gathered one at a time. All other parameters belong to the root."""

    @abc.abstractmethod
    def _projection(self) -> tuple[Callable[[Tensor], Tensor], dict[str, Tensor]]:
        """The head as a function, and the copies of its weights that the function uses."""

    def probe(self, world: World) -> None:
        """Runs the loaded model to find out what its config does not tell, and updates `spec`."""

    def skip_probe(self) -> None:
        """For a model whose parameters have no values. It assumes what the probe would find."""

    def own_cache_decoder(
        self, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> Decoder:
        raise NotImplementedError

    def fsdp_dtype(self) -> torch.dtype | None:
        """What FSDP2 casts the parameters to, which halves what it sends. It casts all of them or none."""
        names = (name for name, _ in self.module.named_parameters())
        return self.dtype if self.has_master_weights and not any(map(self._stays_fp32, names)) else None

    def head(self, mode: ExecutionMode) -> Head:
        """Its weights are cast once here, for all chunks of the loss."""
        backbone, scale, soft_cap = self.backbone, self.logit_scale, self.soft_cap
        project, casts = self._projection()
        weights = dict(backbone.head_module().named_parameters()) | casts
        if (merged := backbone.shared_adapters.merged_head(weights["weight"])) is not None:
            weights["weight"], project = merged, partial(plain_linear, merged, weights.get("bias"))
        rows = backbone.token_rows().get(
            backbone.embedding_name if backbone.is_tied() else backbone.head_name
        )

        def logits(chunk: Tensor) -> Tensor:
            with computing_on(mode, chunk.device):
                if mode.precision == "stored":
                    chunk = chunk.to(weights["weight"].dtype)  # Some models keep their head in fp32.
                out = project(chunk) if rows is None else rows.add_to_logits(project(chunk), chunk)
            return scale_and_cap(out, scale, soft_cap)

        used = [*weights.values(), *(() if rows is None else rows.parameters())]
        trainable = [tensor for tensor in used if tensor.requires_grad]
        return Head(logits, weights["weight"], weights.get("bias"), trainable, scale, soft_cap)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Each rank runs alone, and casts each trained weight once, not once for every token."""
        world, self.sharded_over, self._kept_casts = self.sharded_over, None, {}
        try:
            yield
        finally:
            self.sharded_over, self._kept_casts = world, None

    def _stays_fp32(self, name: str) -> bool:
        """A quantized weight's bytes are labelled fp32, and a cast would destroy them."""
        return quantizer_of(self.module, name) is not None

    def _compile(self, modules: Sequence[nn.Module]) -> None:
        """Each still runs eagerly when the execution mode says so, as on the guard's safe path."""
        for module in modules:
            module.forward = partial(self._run_compiled, module.forward, parallelize.compiled(module.forward))

    def _run_compiled(
        self, eager: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return (compiled if self._mode.compile else eager)(*args, **kwargs)

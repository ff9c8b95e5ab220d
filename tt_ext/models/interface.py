"""All that the rest of tt_ext knows of a student or a live teacher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.attention.packed import AttentionFactory, PackedAttention
from tt_ext.config.blocks import ModelConfig
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Tokenizer
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.flops import ModelFlops
from tt_ext.models.token_rows import TrainTokens
from tt_ext.models.weights import Weights
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding
from tt_ext.runtime.world import World


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before any weight loads."""

    vocab_size: int  # the head's outputs, padding included
    hidden_size: int
    num_params: int  # without adapters
    max_positions: int
    has_position_table: bool  # If so, a document longer than `max_positions` cannot run at all.
    has_adapters: bool
    attention: AttentionSpec
    flops: ModelFlops
    train_tokens: TrainTokens = None  # as the config has it
    # For transformers' modules this is an estimate until `load` has compared with the model's own forward pass.
    can_pack: bool = True
    has_own_cache: bool = False  # for sampling, if it cannot pack; see `WithOwnCache`
    max_packed_length: int | None = None  # A batch with a longer document runs each document apart.
    router_loss_coef: float | None = None  # set for a mixture-of-experts student that has a router loss


@dataclass(frozen=True)
class Head:
    """The output projection. Under FSDP2 it is valid only after a forward pass, which gathers it.

    `logits` computes soft_cap * tanh(scale * linear(hidden, weight, bias) / soft_cap).
    """

    logits: Callable[[Tensor], Tensor]  # [n, hidden_size] to new logits [n, vocab_size]
    weight: Tensor  # [vocab_size, hidden_size], without any adapter
    bias: Tensor | None
    trainable: Sequence[Tensor]  # all that `logits` uses and that needs a gradient
    scale: float = 1.0
    soft_cap: float | None = None


def scale_and_cap(logits: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    if soft_cap is not None:
        return torch.tanh(logits * (scale / soft_cap)) * soft_cap
    return logits if scale == 1 else logits * scale


@dataclass(frozen=True)
class LoadOptions:
    world: World
    attention: AttentionFactory = PackedAttention
    seed: int = 0  # for the adapters' initial values
    train_token_ids: Sequence[int] = ()  # tokens whose embedding and head rows are trained beside LoRA
    sharding: Sharding | None = None  # None for a single process with no launcher


class CausalLM(Protocol):
    """It is built on the meta device, which takes no memory and reads no weight. Call `load` before running it."""

    config: ModelConfig
    spec: ModelSpec
    weights: Weights  # the pretrained checkpoint
    dtype: torch.dtype  # of compute and of frozen weights. Trainable weights are always fp32.
    module: nn.Module  # Its submodules' names are those that the guard reports.
    attention: AttentionFactory  # the fast back end

    def blocks(self) -> Sequence[nn.Module]:
        """The decoder layers: the units of FSDP2, activation checkpointing and compile."""

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        """After the final norm, at `batch.loss_indices`: [n, hidden_size]."""

    def head(self, mode: ExecutionMode) -> Head: ...

    def trainable(self) -> dict[str, nn.Parameter]:
        """Under the names that checkpoints and incidents store."""

    def identity(self) -> dict[str, Any]:
        """The settings that give the trainable tensors their meaning, as JSON values under readable names."""

    def check_files(self) -> None:
        """Checks names and shapes from the files' headers, if the weights are on this disk already."""

    def load(self, options: LoadOptions) -> None:
        """Quantizes, compiles and shards the model, and reads this rank's part of the weights."""

    def prepare(self, options: LoadOptions) -> None:
        """As `load`, but the parameters stay on the meta device. For the planner, with `allocate`."""

    def allocate(self) -> None:
        """Gives each parameter memory on the default device, and no value."""

    def reset(self, seed: int) -> None:
        """Gives the trainable tensors their initial values again."""

    def set_gradient_sync(self, is_last_microbatch: bool) -> None: ...

    def evaluating(self) -> AbstractContextManager[None]:
        """No dropout and no gradients."""

    def gathered(self) -> AbstractContextManager[None]:
        """Inside `evaluating`: after one forward pass on every rank, each may run as many more as it likes."""

    def export(
        self, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
    ) -> list[Path]:
        """Writes final/ and adapter/, and returns the folders. Every rank calls it."""


class MixtureOfExperts(CausalLM, Protocol):
    """A student whose `spec.router_loss_coef` is set."""

    def take_router_loss(self) -> Tensor | None:
        """transformers' `aux_loss` over all tokens of the last `hidden_states`. None if it had no document."""


class Decoder(Protocol):
    """Extends sequences a token at a time. `start` and `append` return each one's last hidden state."""

    def start(self) -> Tensor: ...

    def keep(self, slots: list[int]) -> None:
        """Drops the other sequences."""

    def append(self, tokens: Tensor) -> Tensor: ...


class WithOwnCache(CausalLM, Protocol):
    """A model whose `spec.has_own_cache` is set, such as a recurrent hybrid."""

    def own_cache_decoder(
        self, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> Decoder: ...


def forward(model: CausalLM, batch: Batch, mode: ExecutionMode) -> HiddenStates:
    backend = model.attention if mode.fast_attention else PackedAttention
    hidden = model.hidden_states(batch, batch.layout(backend(batch.lengths)), mode)
    head = model.head(mode)
    return HiddenStates(hidden, head.logits, head.trainable)

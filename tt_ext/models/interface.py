"""`CausalLM`: all that the rest of tt_ext knows of a student or a live teacher."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from tt_ext.losses.objective import HiddenStates
from tt_ext.models import export, loading, parallelize, token_rows
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.backbone import Backbone, Decoder, Head, LoadOptions, ModelSpec, Root
from tt_ext.models.converters import CONVERTERS, Converter
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.sharding import Sharding, is_nf4
from tt_ext.runtime.world import World

__all__ = ["CausalLM", "Decoder", "Head", "LoadOptions", "ModelSpec", "forward"]


class CausalLM:
    """It is built on the meta device, which takes no memory and reads no weight. Call `load` before running it."""

    root: Root  # from `prepare` on

    def __init__(
        self, config: ModelConfig, backbone: Backbone, converters: Sequence[type[Converter]] = ()
    ) -> None:
        self.config, self.backbone = config, backbone
        self.weights = backbone.settings.weights  # the pretrained checkpoint
        self.dtype = backbone.dtype  # of compute and of frozen weights. Trainable weights are always fp32.
        self.attention: AttentionFactory = PackedAttention  # the fast back end
        self.sharding: Sharding | None = None
        self._converters = [converter(backbone, config) for converter in (*CONVERTERS, *converters)]
        self._is_running = False
        for converter in self._converters:
            converter.on_build()
        if backbone.settings.frozen:
            self.module.requires_grad_(False)
        # In bf16, an update below 1/256 of a weight would be rounded away.
        for parameter in self.trainable().values():
            parameter.data = parameter.data.float()
        self.spec = backbone.describe()

    @property
    def module(self) -> nn.Module:
        """Its submodules' names are those that the guard reports."""
        return self.backbone.module

    def blocks(self) -> Sequence[nn.Module]:
        """The decoder layers: the units of FSDP2, activation checkpointing and compile."""
        return self.backbone.blocks()

    def trainable(self) -> dict[str, nn.Parameter]:
        """Under the names that checkpoints and incidents store."""
        return self.backbone.trainable()

    def identity(self) -> dict[str, Any]:
        """The settings that give the trainable tensors their meaning, as JSON values under readable names."""
        return self.backbone.identity()

    def check_files(self) -> None:
        """Checks names and shapes from the files' headers, if the weights are on this disk already."""
        if (
            isinstance(self.weights, HFWeights)
            and self.weights.is_downloaded
            and not self.backbone.quantization
        ):
            self.backbone.checkpoint.check()
            for converter in self._converters:
                converter.check_files()

    def unlearned_tokens(self, candidates: Sequence[int]) -> list[int]:
        """Those whose embedding row or head row shows no sign of training. It may download the weights."""
        if not candidates:
            return []
        modules = self.backbone.embedding_name, self.backbone.head_name
        matrices = [self.backbone.checkpoint.stored_name(f"{module}.weight") for module in modules]
        return token_rows.unlearned_tokens(self.weights, matrices, candidates)

    def unlearned_lr_factor(self, lr: float) -> float:
        """For the rows that `unlearned_tokens` finds."""
        name = self.backbone.checkpoint.stored_name(f"{self._logits_module}.weight")
        return token_rows.unlearned_lr_factor(self.weights, name, lr) if name in self.weights.shapes else 1.0

    def head_rows(self) -> Tensor | None:
        """What training adds to the head's rows of `train_tokens`, whether or not it is tied."""
        rows = self.backbone.token_rows().get(self._logits_module)
        return None if rows is None else rows.delta

    @property
    def _logits_module(self) -> str:
        return self.backbone.embedding_name if self.backbone.is_tied() else self.backbone.head_name

    def add_adapter(self, name: str, weights: AdaptedWeights) -> bool:
        """Lets a PEFT adapter share this frozen model as its base. Call it before `load` or `prepare`.

        False, with the model unchanged, if the adapter has another base or needs weights of its own.
        """
        if self.trainable() or hasattr(self, "root"):
            raise ValueError("Adapters can be added only to a frozen model, and only before it loads.")
        is_plain = type(self.weights) is HFWeights and not self.backbone.quantization
        is_its_base = is_plain and self.weights.folder.resolve() == weights.folder.resolve()
        return is_its_base and self.backbone.shared_adapters.add(self.backbone, name, weights.adapter)

    def using_adapter(self, name: str | None) -> AbstractContextManager[None]:
        """None is the plain base. A `head` that is taken inside keeps the adapter afterwards."""
        return self.backbone.shared_adapters.using(name)

    def load(self, options: LoadOptions) -> None:
        """Converts, compiles and shards the model, and reads this rank's part of the weights."""
        backbone, world = self.backbone, options.world
        if backbone.quantization:
            backbone.load_quantized(world.device)
            self.prepare(options)
        else:
            loading.match_checkpoint(backbone)
            for converter in self._converters:
                converter.check_files()
            self.prepare(options)
            is_offloaded = self.config.fsdp_cpu_offload and self.sharding is not None
            storage = torch.device("cpu") if is_offloaded else world.device
            loading.load_weights(backbone, loading.Devices(world.device, storage), options.seed)
        self.root.sharded_over = None if self.sharding is None else world
        self.root.probe(world)
        self.spec = self.root.spec
        self._on_initial_weights()

    def prepare(self, options: LoadOptions) -> None:
        """As `load`, but the parameters stay on the meta device. For the planner, with `allocate`."""
        backbone, self.attention = self.backbone, options.attention
        if (
            not backbone.quantization
        ):  # A quantization library's modules can be neither converted nor sharded.
            for converter in self._converters:
                converter.on_prepare(options)
            loading.place_buffers(self.module, options.world.device)
            self.sharding = parallelize.sharding_of(self.module, options.sharding)
        self.root = root = backbone.wrap(self.config, self.spec, options.world)
        root.train(not backbone.settings.frozen)
        if self.sharding is not None:
            parallelize.shard(root, root.fsdp_units(), self.sharding, self.config, root.fsdp_dtype())

    def allocate(self) -> None:
        """Gives each parameter memory on the default device, and no value."""
        if any(map(is_nf4, self.module.parameters())):
            raise UserError(
                f"The planner cannot simulate the NF4 tensors of `{self.config.key}`. Plan without quantize_base."
            )
        loading.allocate(self.module)
        self.root.skip_probe()

    def reset(self, seed: int) -> None:
        """Gives the trainable tensors their initial values again."""
        loading.reset_trainable(self.backbone, seed)
        self._on_initial_weights()

    def _on_initial_weights(self) -> None:
        loading.dither_master_weights(self.backbone)
        for converter in self._converters:
            converter.on_initial_weights()

    def hidden_states(self, batch: Batch, attention: PackedAttention, mode: ExecutionMode) -> Tensor:
        """After the final norm, at `batch.loss_indices`: [n, hidden_size]."""
        if not self._is_running and any(converter.needs_running for converter in self._converters):
            raise RuntimeError("This model runs only inside its `running` or `evaluating`.")
        return self.root.hidden_states(batch, attention, mode)

    def head(self, mode: ExecutionMode) -> Head:
        return self.root.head(mode)

    def take_router_loss(self) -> Tensor | None:
        """transformers' `aux_loss` over the last `hidden_states`. None without a router loss, or a document."""
        loss, self.root.router_loss = self.root.router_loss, None
        return loss

    def own_cache_decoder(
        self, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> Decoder:
        """For a model whose `spec.has_own_cache` is set, such as a recurrent hybrid."""
        return self.root.own_cache_decoder(prompts, mode, device)

    def set_gradient_sync(self, is_last_microbatch: bool) -> None:
        parallelize.set_gradient_sync(self.root, self.sharding, self.spec.has_adapters, is_last_microbatch)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a step's passes, on all ranks. Inside, the parameters may hold other values, such as rounded ones."""
        was_running = self._is_running
        with ExitStack() as stack:
            for converter in () if was_running else self._converters:
                stack.enter_context(converter.running())
            self._is_running = True
            stack.callback(setattr, self, "_is_running", was_running)
            yield

    def finish_gradients(self) -> None:
        """Inside `running`, after a step's last backward pass."""
        for converter in self._converters:
            converter.finish_gradients()

    def abandon_pass(self) -> None:
        """Gives the parameters their real values, even if another thread is stuck inside `running`."""
        for converter in self._converters:
            converter.abandon_pass()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """`running`, with no dropout and no gradients."""
        with self.running(), parallelize.evaluating(self.root):
            yield

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Inside `evaluating`: after one forward pass on every rank, each may run as many more as it likes."""
        with parallelize.keeping_gathered(self.root, self.sharding, self.config), self.root.sampling():
            yield

    def export(
        self, output_dir: Path, tokenizer: Tokenizer, trained_on_chats: bool, world: World
    ) -> list[Path]:
        """Writes final/ and adapter/, and returns the folders. Every rank calls it."""
        return export.export(self.backbone, self.config, tokenizer, trained_on_chats, output_dir, world)


def forward(model: CausalLM, batch: Batch, mode: ExecutionMode) -> HiddenStates:
    backend = model.attention if mode.fast_attention else PackedAttention
    hidden = model.hidden_states(batch, batch.layout(backend(batch.lengths)), mode)
    head = model.head(mode)
    return HiddenStates(hidden, head.logits, head.trainable)

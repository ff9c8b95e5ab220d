"""Converters change a model's modules before it is compiled and sharded, as in torchtitan.

They see only a `Backbone`, so each works on both. To add one, subclass `Converter` and list it in `CONVERTERS`.
One from a package above this one is passed to `build_model`.
"""

from contextlib import AbstractContextManager, nullcontext

from tt_ext.config.blocks import ModelConfig
from tt_ext.errors import UserError
from tt_ext.models.adapters import AttachedAdapter
from tt_ext.models.backbone import Backbone, LoadOptions
from tt_ext.models.lora import add_lora, lora_modules
from tt_ext.models.parallelize import sharding_of
from tt_ext.models.quantize import quantize_blocks
from tt_ext.models.token_rows import TokenRows


class Converter:
    """`on_build` and `on_prepare` run on the meta device. In `CONVERTERS`, one that is not asked for does nothing."""

    needs_running = False  # whether a forward pass outside `running` would be wrong

    def __init__(self, backbone: Backbone, config: ModelConfig) -> None:
        self.backbone, self.config = backbone, config

    def on_build(self) -> None:
        """For a change to which weights are trained, since the model's `spec` is taken after this."""

    def on_prepare(self, options: LoadOptions) -> None:
        """For any other change. The checkpoint's tensors are read after this, by name."""

    def check_files(self) -> None:
        """Once the headers of the checkpoint's files can be read."""

    def on_initial_weights(self) -> None:
        """After they are loaded, and after each `CausalLM.reset`."""

    def finish_gradients(self) -> None:
        """Inside `running`, after a step's last backward pass."""

    def running(self) -> AbstractContextManager[None]:
        """Around any number of passes between two changes to the weights. All ranks enter it together."""
        return nullcontext()

    def abandon_pass(self) -> None:
        """Puts back what `running` has changed, for good. Another thread may call it, to save a stuck run."""


class Lora(Converter):
    def on_build(self) -> None:
        # The modules of a component other than `from_pretrained` come with their adapters.
        if self.backbone.adapter is None and not lora_modules(self.backbone.module):
            add_adapters(self.backbone)


class MultiLora(Converter):
    """The adapters of `CausalLM.add_adapter`."""

    def on_prepare(self, options: LoadOptions) -> None:
        self.backbone.shared_adapters.attach(self.backbone)


class Quantize(Converter):
    def on_prepare(self, options: LoadOptions) -> None:
        if scheme := self.backbone.settings.quantize:
            quantize_blocks(self.backbone.blocks(), scheme)


class TrainTokenRows(Converter):
    """Not for a matrix that is trained anyway, in full or by LoRA. A tied head shares the embeddings' rows."""

    def on_prepare(self, options: LoadOptions) -> None:
        backbone, adapter = self.backbone, self.backbone.adapter
        if not (ids := sorted({*options.train_token_ids, *(adapter.token_ids if adapter else ())})):
            return
        embedding, head = backbone.module.get_submodule(backbone.embedding_name), backbone.head_module()
        if not embedding.weight.requires_grad:
            backbone.module.embedding_rows = TokenRows(ids, embedding.weight.shape[1])
        if not (backbone.is_tied() or head.weight.requires_grad or hasattr(head, "lora_a")):
            backbone.module.head_rows = TokenRows(ids, head.weight.shape[1])


class Fp8Matmul(Converter):
    def on_prepare(self, options: LoadOptions) -> None:
        backbone = self.backbone
        if self.config.fp8_matmul:
            backbone.fp8.convert(backbone.blocks(), sharding_of(backbone.module, options.sharding))


# LoRA freezes the weights that `Quantize` packs, and `Fp8Matmul` keeps no copy of a weight that is packed.
CONVERTERS: tuple[type[Converter], ...] = (Lora, MultiLora, Quantize, TrainTokenRows, Fp8Matmul)


def add_adapters(backbone: Backbone) -> None:
    """The PEFT adapter that `source` names, or new LoRA layers, or neither."""
    settings = backbone.settings
    if (adapter := settings.adapter) is not None:
        naming = backbone.checkpoint.adapter_naming(adapter)
        embedding, head = (naming.of_module(name) for name in (backbone.embedding_name, backbone.head_name))
        if backbone.is_tied() and adapter.unties(embedding, head):
            backbone.untie_head()
            backbone.settings = settings.with_untied_head()
        backbone.adapter = AttachedAdapter(
            adapter, backbone.module, naming, head, settings.frozen, settings.adapter_dropout
        )
    elif settings.lora is not None:
        if "output" in settings.lora_targets and backbone.is_tied():
            raise UserError(
                "This model's head is tied to its embeddings. Set model.apply_lora_to_output=False."
            )
        if not (names := backbone.lora_targets(settings.lora_targets)):
            raise UserError(
                f"LoRA finds nothing to adapt in {settings.weights.label} for {sorted(settings.lora_targets)}. "
                "Change model.lora_attn_modules or model.apply_lora_to_mlp, or set model.lora_rank=null."
            )
        add_lora(backbone.module, dict.fromkeys(names, settings.lora))

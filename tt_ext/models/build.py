"""Builds a `CausalLM` from a config block, and holds the two `from_pretrained` components.

`build_model` only reads the arguments of those components, and chooses the backbone itself. Called directly, as by
a stock recipe, they return torchtune modules.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torchtune.modules import TransformerDecoder

from tt_ext.config.blocks import ModelConfig
from tt_ext.config.schema import DEFAULT_LORA_ALPHA
from tt_ext.errors import UserError
from tt_ext.models import loading
from tt_ext.models.backbone import Backbone
from tt_ext.models.converters import Converter, add_adapters
from tt_ext.models.interface import CausalLM
from tt_ext.models.quantize import Scheme, check_gpu, quantize_blocks
from tt_ext.models.settings import (
    ATTENTION_TARGETS,
    AttentionTarget,
    ModelSettings,
    model_settings,
    student_settings,
    teacher_settings,
)
from tt_ext.models.token_rows import TrainTokens
from tt_ext.models.torchtune.architecture import read_architecture
from tt_ext.models.torchtune.backbone import TorchtuneBackbone
from tt_ext.models.torchtune.checkpoint import check_loaded_state_dicts
from tt_ext.models.weights import HFWeights, Weights
from tt_ext.runtime.device import gpu_info
from tt_ext.runtime.logging import logger

# Not public: with this variable set to 1, benchmarks and tests run a Llama on transformers' modules too.
FORCE_TRANSFORMERS = "_TT_EXT_FORCE_TRANSFORMERS"


def build_model(
    config: ModelConfig, dtype: torch.dtype, frozen: bool = False, converters: Sequence[type[Converter]] = ()
) -> CausalLM:
    model = CausalLM(config, _build_backbone(config, dtype, frozen), converters)
    if config.checkpointer is not None and isinstance(model.weights, HFWeights):
        logger.info(
            f"Weights: {config.key} loads {model.weights.label} itself, so the '{config.checkpointer_key}' block "
            "is not used."
        )
    return model


def backbone_of_tensors(names: Iterable[str]) -> str:
    """For the trained tensors of a checkpoint or an incident that does not record its backbone."""
    is_torchtune = any(re.match(r"(layers\.\d+|tok_embeddings|output)\.", name) for name in names)
    return "torchtune" if is_torchtune else "transformers"


def _build_backbone(config: ModelConfig, dtype: torch.dtype, frozen: bool) -> Backbone:
    if config.backbone not in (None, "torchtune", "transformers"):
        raise UserError(
            f"The run was trained on the backbone {config.backbone!r}, which is unknown. Upgrade tt_ext."
        )
    if (settings := model_settings(config.component)) is None:
        if config.backbone == "transformers":
            raise _other_backbone(config, f"{config.key}._component_ builds torchtune's.")
        return TorchtuneBackbone.from_component(config, dtype, frozen)
    settings = replace(settings, frozen=frozen or settings.frozen)
    obstacle = _torchtune_obstacle(settings.weights)
    if obstacle and config.backbone == "torchtune":
        raise _other_backbone(config, f"those cannot run this model. {obstacle}")
    default = "transformers" if obstacle or os.environ.get(FORCE_TRANSFORMERS) == "1" else "torchtune"
    # Without a config.json, `read_architecture` says what is missing.
    if (config.backbone or default) == "torchtune" or not (settings.weights.folder / "config.json").is_file():
        return TorchtuneBackbone.from_pretrained(settings, dtype)
    from tt_ext.models.hf.backbone import (
        TransformersBackbone,  # transformers' modeling code is slow to import.
    )

    return TransformersBackbone(settings, dtype)


def _torchtune_obstacle(weights: Weights) -> str | None:
    try:
        read_architecture(weights.folder, weights.label)
    except UserError as error:
        return str(error)
    return None


def _other_backbone(config: ModelConfig, reason: str) -> UserError:
    return UserError(
        f"The run's {config.role} has changed: it was trained on {config.backbone} modules, and {reason}\n"
        "Put it back as it was (run.json has that config), or start anew in another output_dir."
    )


def from_pretrained(
    source: str,
    lora_rank: int | None = None,
    lora_alpha: float | None = DEFAULT_LORA_ALPHA,
    lora_dropout: float = 0.0,
    lora_attn_modules: list[AttentionTarget] | None = ATTENTION_TARGETS,
    apply_lora_to_mlp: bool = True,
    apply_lora_to_output: bool = False,
    train_tokens: TrainTokens = "auto",
    revision: str | None = None,
    quantize: Scheme | None = None,
    use_dora: bool = False,
    base_revision: str | None = None,
) -> TransformerDecoder:
    """A Llama, Mistral, Qwen2, Qwen2.5 or Qwen3 checkpoint as torchtune modules, with its weights.

    It takes torch's default device and dtype. On the meta device it stays empty, for the recipe to shard
    and then load. As a block of `tt_ext/kd_distributed`, it takes any transformers causal LM.

    Args:
        source: a folder or a hub id, of a model or of a PEFT adapter to go on training.
        lora_rank: None trains all weights.
        lora_alpha: the adapters are scaled by this over the rank, so one rate suits any rank. None is twice the rank.
        lora_dropout: on the adapters' inputs.
        lora_attn_modules: the attention projections to adapt. None is all but `k_proj`.
        apply_lora_to_mlp: adapt the three MLP projections.
        apply_lora_to_output: adapt the head, which must not be tied.
        train_tokens: tokens or ids whose embedding and head rows `tt_ext/kd_distributed` trains beside LoRA.
            `auto` takes the special tokens in the data that the checkpoint never learned.
        revision: a branch, tag or commit of a hub model.
        quantize: QLoRA: store the layers' frozen weights as `nf4`, `int8` or `fp8`.
        use_dora: DoRA: also train the norm of each adapted output's weights.
        base_revision: if `source` is an adapter, a revision of its base model in place of the one that it names.
    """
    settings = student_settings(
        source,
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        lora_dropout=lora_dropout,
        lora_attn_modules=lora_attn_modules,
        apply_lora_to_mlp=apply_lora_to_mlp,
        apply_lora_to_output=apply_lora_to_output,
        train_tokens=train_tokens,
        revision=revision,
        quantize=quantize,
        use_dora=use_dora,
        base_revision=base_revision,
    )
    if isinstance(settings.train_tokens, list) and torch.get_default_device().type != "meta":
        raise UserError(
            "Only `tune run tt_ext/kd_distributed` trains model.train_tokens. Use it, or set null."
        )
    return _pretrained_decoder(settings)


def frozen_from_pretrained(
    source: str, quantize: Scheme | None = None, revision: str | None = None, base_revision: str | None = None
) -> TransformerDecoder:
    """As `tt_ext.models.from_pretrained`, but frozen and in eval mode.

    Args:
        source: a folder or a hub id, of a model or of a PEFT adapter.
        quantize: store the layers' weights as `nf4`, `int8` or `fp8`, a tensor at a time as they load.
        revision: a branch, tag or commit of a hub model.
        base_revision: if `source` is an adapter, a revision of its base model in place of the one that it names.
    """
    return _pretrained_decoder(teacher_settings(source, quantize, revision, base_revision)).eval()


def _pretrained_decoder(settings: ModelSettings) -> TransformerDecoder:
    """On torch's default device, and in its default dtype."""
    backbone = TorchtuneBackbone.from_pretrained(settings, torch.get_default_dtype())
    decoder, device = backbone.module, torch.get_default_device()
    add_adapters(backbone)
    if device.type == "meta":
        decoder.pretrained_backbone = (
            backbone  # If `build_model` is the caller's caller, it loads the weights.
        )
    else:
        loading.match_checkpoint(backbone)
        if settings.quantize:
            check_gpu(settings.quantize, gpu_info(device), "teacher_model" if settings.frozen else "model")
            quantize_blocks(backbone.blocks(), settings.quantize)
        loading.place_buffers(decoder, device)
        loading.load_weights(backbone, loading.Devices(device, device), seed=torch.initial_seed() % 2**32)
    decoder.state_dict_check = check_loaded_state_dicts(decoder, settings.weights)
    return decoder

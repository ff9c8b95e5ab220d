"""From config.json to transformers' model on the meta device, and what can be read off that model."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto import modeling_auto

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.errors import UserError
from tt_ext.models.loading import set_tensor
from tt_ext.models.torchtune.architecture import context_length
from tt_ext.runtime.files import read_json

# The first that knows a model type builds it. transformers lists some audio models as sequence-to-sequence only.
_AUTO_CLASSES = (
    (AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    (AutoModelForMultimodalLM, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
    (AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
)
# Past the length in one of these fields, a model attends in another way, which a short probe cannot see.
_LENGTH_LIMITS = ("attention_chunk_size", "index_topk", "keep_window_size")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_ROUTER_NAMES = {"gate", "router", "router_gate"}
_NOT_A_CAUSAL_LM = ("Classification", "QuestionAnswering", "MaskedLM", "MultipleChoice", "RewardModel")
# Fields of config.json that do not change what the trained tensors mean.
_NOT_IN_IDENTITY = (
    "_name_or_path",
    "_token_id",
    "architectures",
    "auto_map",
    "drop",
    "dropout",
    "dtype",
    "initializer_range",
    "output_router_logits",
    "transformers_version",
    "use_cache",
)


def read_config(folder: Path, label: str) -> Any:
    """Only classes that transformers itself ships are used, so code in the checkpoint never runs."""
    fields = read_json(folder / "config.json")
    model_type = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(model_type, str) or auto_class(model_type) is None:
        needs_code = isinstance(fields, dict) and "auto_map" in fields
        code = " It needs the code in its own folder, which tt_ext never runs." if needs_code else ""
        raise UserError(
            f"{label}: config.json has model_type = {model_type!r}, for which transformers has no causal "
            f"language model.{code} Use another checkpoint, or upgrade transformers if the model is new."
        )
    if other := [name for name in fields.get("architectures") or () if name.endswith(_NOT_A_CAUSAL_LM)]:
        raise UserError(
            f"{label}: config.json has architectures = {other}, which does not predict the next token. "
            "Use a causal language model's checkpoint."
        )
    try:
        config = CONFIG_MAPPING[model_type].from_json_file(folder / "config.json")
    except Exception as error:  # Its validators raise types of their own.
        raise UserError(
            f"{label}: transformers refuses its config.json: {in_one_line(error)}. Restore the file."
        ) from error
    if config.is_encoder_decoder and auto_class(model_type) is not AutoModelForCausalLM:
        raise UserError(
            f"{label}: config.json has model_type = {model_type!r}, an encoder-decoder model, for which "
            "transformers has no causal language model. Use a decoder-only model's checkpoint."
        )
    # In Qwen's Omni models the thinker writes the text, and the other parts turn that into speech.
    return getattr(config, "thinker_config", None) or config


def auto_class(model_type: str) -> Any:
    """The class that builds or loads this type, or None. A multimodal one runs as a causal LM on text alone."""
    return next((auto for auto, names in _AUTO_CLASSES if model_type in names), None)


def build_on_meta(config: Any, dtype: torch.dtype, label: str) -> Any:
    """Buffers that checkpoints do not store, such as RoPE frequencies, get their values on the CPU."""
    try:
        with torch.device("meta"):
            model = auto_class(config.model_type).from_config(
                config, dtype=dtype, attn_implementation="eager", trust_remote_code=False
            )
        # from_pretrained does the same. The parameters are on the meta device, so initialising them is free.
        for name, buffer in list(model.named_non_persistent_buffers()):
            set_tensor(model, name, torch.empty_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    except Exception as error:
        raise UserError(
            f"{label}: transformers cannot build this model: {in_one_line(error)}. "
            + ("Install that library." if isinstance(error, ImportError) else "Check its config.json.")
        ) from error
    if not isinstance(model.get_output_embeddings(), nn.Linear):
        raise UserError(
            f"{label}: {type(model).__name__} has no single linear head over its vocabulary, which "
            "distillation needs. Use another model."
        )
    # As from_pretrained leaves them, even a table that was built frozen.
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and stays_fp32(model, name, dtype):
            tensor.data = tensor.data.float()
    return model


def stays_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Whether transformers keeps this tensor in fp32 when it loads the model in `dtype`."""
    parts = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        parts += model._keep_in_fp32_modules or ()
    return any(part in name for part in parts)


def embedding_and_head_names(model: Any) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]


def is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def drop_other_modalities(model: Any) -> None:
    """Removes the vision and audio towers, and freezes what joins them to the text model."""
    text_config, embeddings = text_config_of(model), model.get_input_embeddings()
    if text_config is model.config:
        return
    # BLIP-2 and its like cannot be called without an image, but hold a whole causal LM.
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    if pixels is not None and pixels.default is pixels.empty and hasattr(model, "language_model"):
        model.forward = model.language_model.forward
    for name, module in list(model.named_modules()):
        is_tower = isinstance(module, PreTrainedModel) and module.config is not text_config
        if is_tower and embeddings not in module.modules() and module in model.modules():
            model.set_submodule(name, _DroppedTower())
    text_models = [m for m in model.modules() if isinstance(m, PreTrainedModel) and m.config is text_config]
    if text_models:
        used = {p for part in (text_models[0], model.get_output_embeddings()) for p in part.parameters()}
        for parameter in set(model.parameters()) - used:
            parameter.requires_grad_(False)
        # In training mode, some ask which tokens are images. The text model keeps its own mode, and so its dropout.
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and module.config is model.config:
                module.register_forward_pre_hook(lambda wrapper, _: setattr(wrapper, "training", False))


class _DroppedTower(nn.Module):
    device = None  # Qwen2-Audio reads it even if there is no audio.


def text_config_of(model: Any) -> Any:
    return getattr(model.config, "text_config", None) or model.config


def find_blocks(model: Any) -> dict[str, nn.Module]:
    """The decoder layers, by name."""
    classes = set(model._no_split_modules or ())
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_block = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes
        is_outermost = not name.startswith(tuple(f"{outer}." for outer in blocks))
        if is_block and is_outermost and name.rpartition(".")[0] in lists:
            blocks[name] = module
    if blocks or not lists:
        return blocks
    largest = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
    return {f"{largest}.{number}": block for number, block in enumerate(lists[largest])}


def attention_spec(model: Any, dtype: torch.dtype, backward: bool) -> AttentionSpec:
    config = text_config_of(model)
    num_heads = _number(config, "num_attention_heads") or 1
    head_dim = (
        _number(config, "qk_head_dim", "head_dim") or model.get_output_embeddings().in_features // num_heads
    )
    return AttentionSpec(
        num_heads,
        _number(config, "num_key_value_heads") or num_heads,
        head_dim,
        dtype,
        backward,
        window=_number(config, "sliding_window"),
        soft_cap=getattr(_layer_configs(config)[0], "attn_logit_softcapping", None),
        has_sinks=any(name.endswith(".sinks") for name, _ in model.named_parameters()),
    )


def may_use_sdpa(model: Any) -> bool:
    """transformers' SDPA has no soft cap, and the probe's short documents may not reach the cap."""
    return model._supports_sdpa and attention_spec(model, model.dtype, False).soft_cap is None


def max_positions(model: Any) -> tuple[int, bool]:
    """The context length, and whether the model has a table of positions that ends there."""
    config = text_config_of(model)
    limit = _number(config, "max_position_embeddings", "max_seq_len", "max_target_positions")
    if limit is None:
        return 2**20, False
    ropes = _rope_settings(config)
    return max((context_length(limit, rope) for rope in ropes), default=limit), not ropes


def max_packed_length(model: Any) -> int | None:
    """The longest document whose result does not depend on how long its neighbours in a batch are."""
    config = text_config_of(model)
    limits = [_number(config, field) for field in _LENGTH_LIMITS]
    for rope in _rope_settings(config):
        # These two choose their frequencies by the largest position in the batch.
        if "dynamic" in rope["rope_type"]:
            limits.append(config.max_position_embeddings)
        if rope["rope_type"] == "longrope" or "long_mscale" in rope:
            limits.append(rope["original_max_position_embeddings"])
    return min(filter(None, limits), default=None)


def known_packing_obstacle(model: Any) -> str | None:
    """What the probe cannot find, because it shows only far into a packed sequence."""
    if getattr(text_config_of(model), "attn_temperature_tuning", False):
        return "it scales queries by their index in the sequence"
    if has_sparse_attention(model):
        return "an indexer chooses the keys that it attends to"
    return None


def has_sparse_attention(model: Any) -> bool:
    """An indexer picks each query's top keys, and how it breaks ties changes with the padding."""
    return any(name.endswith("indexer") for name, _ in model.named_modules())


def seems_to_pack(model: Any, has_recurrent_layers: bool) -> bool:
    """An estimate from the config alone, for the planner."""
    if has_recurrent_layers:
        return known_packing_obstacle(model) is None
    layer_types = set(getattr(text_config_of(model), "layer_types", None) or ())
    has_convolution = any(isinstance(module, nn.Conv1d) for module in model.modules())
    is_plain = model._supports_attention_backend and not has_convolution
    return is_plain and layer_types <= _ATTENTION_LAYERS and known_packing_obstacle(model) is None


def router_loss_coef(model: Any) -> float | None:
    """None if transformers adds no router loss for this model, as for those that balance experts with a bias."""
    coef = getattr(model, "router_aux_loss_coef", None) or getattr(model, "aux_loss_coef", None)
    # Some families have a variant without experts, in which the coefficient is still set.
    return coef if coef and _has_router(model) else None


def parts_without_router(module: nn.Module) -> list[nn.Module]:
    """The largest submodules that neither are a router nor contain one."""
    if not _has_router(module) and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [module] if any(True for _ in module.parameters()) else []
    children = [child for name, child in module.named_children() if name not in _ROUTER_NAMES]
    return [part for child in children for part in parts_without_router(child)]


def _has_router(module: nn.Module) -> bool:
    return any(name.rpartition(".")[2] in _ROUTER_NAMES for name, _ in module.named_modules())


def check_ranks_train_same_weights(model: Any, label: str) -> None:
    """FSDP2 reduces each block's gradients in one collective, which hangs if ranks skip different weights."""
    for name, module in model.named_modules():
        if getattr(module, "layerdrop", 0):
            raise UserError(
                f"{label} skips layers at random, which FSDP2 cannot follow. Set the layerdrop field of its "
                "config.json to 0, or train on one GPU."
            )
        is_list_of_experts = name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)
        if is_list_of_experts and any(p.requires_grad for p in module.parameters()):
            raise UserError(
                f"{label} has a module for each expert, and FSDP2 cannot train one that only some ranks use. "
                "Set model.lora_rank, or train on one GPU."
            )


def config_identity(folder: Path) -> dict[str, Any]:
    """From the file, because the defaults that transformers adds change with its version."""
    fields = read_json(folder / "config.json")
    fields |= fields.pop("text_config", None) or {}
    return {
        f"config.json: {name}": value for name, value in fields.items() if not name.endswith(_NOT_IN_IDENTITY)
    }


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")


def _number(config: Any, *fields: str) -> int | None:
    """The first of these fields that holds a positive integer, in the first layer that has one."""
    values = (getattr(layer, field, None) for field in fields for layer in _layer_configs(config))
    return next((value for value in values if type(value) is int and value > 0), None)


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """One for the whole model, or one for each layer type."""
    ropes = [getattr(layer, "rope_parameters", None) or {} for layer in _layer_configs(config)]
    candidates = [each for rope in ropes for each in (rope, *rope.values())]
    return [each for each in candidates if isinstance(each, dict) and "rope_type" in each]


def _layer_configs(config: Any) -> list[Any]:
    """Where layers differ in a field, transformers refuses to read it from the whole model's config."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]

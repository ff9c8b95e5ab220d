"""Any causal language model that transformers has, as a backbone."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from tt_ext.config.blocks import ModelConfig
from tt_ext.models import flops
from tt_ext.models.backbone import Backbone, ModelSpec, Root
from tt_ext.models.hf import architecture, prequantized
from tt_ext.models.hf.checkpoint import TransformersCheckpoint
from tt_ext.models.hf.recurrent import find_recurrent_layers
from tt_ext.models.hf.root import TransformersRoot
from tt_ext.models.quantize import is_linear
from tt_ext.models.settings import ModelSettings
from tt_ext.models.weights import HFWeights
from tt_ext.runtime.hub import model_folder
from tt_ext.runtime.logging import logger
from tt_ext.runtime.world import World

_Q, _K, _V, _OUTPUT = "q_proj", "k_proj", "v_proj", "output_proj"
# By the last part of a name inside an attention or recurrent layer. A fused layer serves several targets.
_PROJECTIONS = {
    r"q|q_proj|query|wq|q_[ab]_proj|receptance": {_Q},
    r"k|k_proj|key|wk": {_K},
    r"v|v_proj|value|wv": {_V},
    r"kv_proj|kv_b_proj|kv_a_proj_with_mqa": {_K, _V},
    r"qkv_proj|c_attn|query_key_value|wqkv|in_proj|in_proj_qkvz?|linear_[xy]": {_Q, _K, _V},
    r"o|o_proj|out_proj|c_proj|dense|wo|output|linear_out": {_OUTPUT},
}
_MIXERS = re.compile(r"attn|attention|mixer|mamba|conv|temporal_block|lstm")
# Routed experts and their routers stay frozen, as do layers that text alone never reaches, or that are never called.
_NEVER = re.compile(
    r"(^|\.)(experts|router|gate|shared_expert_gate|indexer|altup|encoder_attn|cross_?att[a-z]*)(\.|$)"
)
_MLP_LAYERS = re.compile(r"(gate|up|down|gate_up)_proj")


class TransformersBackbone(Backbone):
    name = "transformers"

    def __init__(self, settings: ModelSettings, dtype: torch.dtype) -> None:
        label = settings.weights.label
        config = architecture.read_config(settings.weights.folder, label)
        self.quantization = prequantized.quantization_of(config)
        if self.quantization:
            prequantized.check_prequantized(self.quantization, label, settings.frozen, settings.quantize)
            if settings.adapter is not None:
                raise settings.adapter.refusal(f"has the quantized base model {label}")
        model = architecture.build_on_meta(config, dtype, label)
        super().__init__(model, settings, dtype)
        self.checkpoint = TransformersCheckpoint(model, settings, config.get_text_config() is not config)
        self._keep_text_model(model)

    def load_quantized(self, device: torch.device) -> None:
        weights = self.settings.weights
        assert isinstance(weights, HFWeights)
        folder = model_folder(weights.label, weights=True, revision=weights.revision)
        model = prequantized.load_prequantized(
            type(self.module), folder, weights.label, self.dtype, device, attn_implementation="eager"
        )
        self._keep_text_model(model)

    def blocks(self) -> list[nn.Module]:
        return list(self._blocks.values())

    def head_module(self) -> Any:
        return self.module.get_output_embeddings()

    def is_tied(self) -> bool:
        return architecture.is_tied(self.module)

    def untie_head(self) -> None:
        head = self.head_module()
        head.weight = nn.Parameter(torch.empty_like(head.weight), head.weight.requires_grad)
        self.module.config.tie_word_embeddings = False

    def lora_targets(self, targets: Collection[str]) -> list[str]:
        names = lora_targets(self._blocks, targets) + ([self.head_name] if "output" in targets else [])
        if names:
            logger.info(f"LoRA adapts {', '.join(sorted({name.rpartition('.')[2] for name in names}))}.")
        return names

    def describe(self) -> ModelSpec:
        model, is_trained = self.module, bool(self.trainable())
        max_positions, has_position_table = architecture.max_positions(model)
        attention = architecture.attention_spec(model, self.dtype, is_trained)
        text_config = architecture.text_config_of(model)
        has_recurrent_layers = bool(find_recurrent_layers(self.blocks()))
        return self._spec(
            attention,
            flops.attention_windows(text_config, attention.window, len(self._blocks)),
            flops.expert_share(text_config),
            max_positions=max_positions,
            has_position_table=has_position_table,
            can_pack=architecture.seems_to_pack(model, has_recurrent_layers),
            has_recurrent_layers=has_recurrent_layers,
            max_packed_length=architecture.max_packed_length(model),
            router_loss_coef=architecture.router_loss_coef(model) if is_trained else None,
        )

    def identity(self) -> dict[str, Any]:
        return architecture.config_identity(self.settings.weights.folder) | self.settings.identity()

    def wrap(self, config: ModelConfig, spec: ModelSpec, world: World) -> Root:
        if world.size > 1 and not self.settings.frozen:
            architecture.check_ranks_train_same_weights(self.module, self.settings.weights.label)
        if world.device.type == "cpu":
            logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_not_advice_for_gpus)
        return TransformersRoot(self, config, spec)

    def _keep_text_model(self, model: Any) -> None:
        architecture.drop_other_modalities(model)
        self.module, self._blocks = model, architecture.find_blocks(model)
        self.embedding_name, self.head_name = architecture.embedding_and_head_names(model)


def lora_targets(blocks: Mapping[str, nn.Module], targets: Collection[str]) -> list[str]:
    """The full names of the linear layers that `targets` mean, in any family."""
    # A weight that several layers share, as in Zamba, could not hold all their adapters once they are merged.
    uses = Counter(
        id(p) for block in blocks.values() for _, p in block.named_parameters(remove_duplicate=False)
    )
    return [
        f"{prefix}.{name}"
        for prefix, block in blocks.items()
        for name, module in block.named_modules()
        if is_linear(module) and uses[id(module.weight)] == 1 and _roles(block, name) & set(targets)
    ]


def _roles(block: nn.Module, name: str) -> set[str]:
    parent_name, _, leaf = name.rpartition(".")
    if _NEVER.search(name):
        return set()
    if not _MIXERS.search(parent_name) or _MLP_LAYERS.fullmatch(leaf):
        return {"mlp"}
    # Mamba's fused kernels read this weight directly and would skip an adapter, so PEFT refuses it too.
    if leaf == "out_proj" and hasattr(block.get_submodule(parent_name), "D"):
        return set()
    return next((roles for names, roles in _PROJECTIONS.items() if re.fullmatch(names, leaf.lower())), set())


def _is_not_advice_for_gpus(record: logging.LogRecord) -> bool:
    """transformers asks for kernel libraries for recurrent layers even on the CPU, where those cannot run."""
    return "is falling back to its reference PyTorch implementation" not in record.getMessage()

"""Chooses the implementation of `CausalLM` for a config block."""

import os
from dataclasses import replace

import torch

from tt_ext.config.blocks import ModelConfig
from tt_ext.errors import UserError
from tt_ext.models.interface import CausalLM
from tt_ext.models.settings import model_settings
from tt_ext.models.torchtune.architecture import read_architecture
from tt_ext.models.torchtune.causal_lm import TorchtuneCausalLM
from tt_ext.models.weights import Weights

# Not public: with this variable set to 1, benchmarks and tests run a Llama on transformers' modules too.
FORCE_TRANSFORMERS = "_TT_EXT_FORCE_TRANSFORMERS"


def build_model(config: ModelConfig, dtype: torch.dtype, frozen: bool = False) -> CausalLM:
    settings = model_settings(config.component)
    if settings is None or not _needs_transformers(settings.weights):
        return TorchtuneCausalLM(config, dtype, frozen, settings)
    from tt_ext.models.hf.causal_lm import HFCausalLM  # transformers' modeling code is slow to import.

    return HFCausalLM(config, replace(settings, frozen=frozen or settings.frozen), dtype)


def _needs_transformers(weights: Weights) -> bool:
    if not (weights.folder / "config.json").is_file():
        return False  # `read_architecture` will say what is missing.
    try:
        read_architecture(weights.folder, weights.label)
    except UserError:
        return True
    return os.environ.get(FORCE_TRANSFORMERS) == "1"

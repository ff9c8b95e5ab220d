"""Chooses the implementation of `CausalLM` for a config block."""

from typing import Literal

import torch

from tt_ext.config.schema import Config
from tt_ext.models.interface import CausalLM
from tt_ext.models.torchtune.causal_lm import TorchtuneCausalLM


def build_model(
    config: Config, key: Literal["model", "teacher_model"], dtype: torch.dtype, frozen: bool = False
) -> CausalLM:
    return TorchtuneCausalLM(config, key, dtype, frozen)

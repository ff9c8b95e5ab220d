"""Finds the cases in which a torchtune builder or checkpointer loads every tensor, yet gives wrong logits."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torchtune.modules import TransformerDecoder

from tt_ext.errors import UserError
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.torchtune.architecture import read_architecture
from tt_ext.models.weights import Weights
from tt_ext.runtime import sharding
from tt_ext.runtime.logging import logger


def check_against_config(decoder: TransformerDecoder, weights: Weights, key: str) -> None:
    """A warning, not an error: torchtune runs such a config, and the user may mean it."""
    try:
        architecture = read_architecture(weights.folder, weights.label)
    except UserError:
        return  # A family or a format that only torchtune knows.
    hint = f"Its logits will differ from transformers'. {key}=tt_ext.models.from_pretrained reads the file."
    rope = copy.deepcopy(decoder.layers[0].attn.pos_embeddings)
    if hasattr(rope, "rope_init"):
        rope.max_seq_len = 1
        rope.rope_init()
        from_config, from_builder = torch.tensor(architecture.rope_frequencies), getattr(rope, "theta", None)
        if from_builder is not None and (
            from_config.shape != from_builder.shape
            or not torch.allclose(from_config, from_builder.float(), 1e-3, 0)
        ):
            logger.warning(
                f"the RoPE base or scaling of {key} is not that of {weights.folder / 'config.json'}. {hint}"
            )
    if architecture.qk_norm:
        logger.warning(
            f"{weights.label} norms q and k before RoPE, but torchtune's attention does so after. {hint}"
        )


def check_loaded_state_dicts(decoder: TransformerDecoder, weights: Weights) -> RemovableHandle:
    """A stock recipe loads its checkpointer's state dict over the weights that `from_pretrained` has read.

    For most families the checkpointer reorders the rows of q and k for torchtune's RoPE. `from_pretrained`
    applies RoPE as transformers does, so every tensor would load and the model would be wrong.
    """
    return decoder.layers[0].attn.register_load_state_dict_pre_hook(partial(_check_row_order, weights))


def _check_row_order(
    weights: Weights, attention: Any, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    name, given = weights.stored_name("layers.0.attn.q_proj.weight"), state.get(f"{prefix}q_proj.weight")
    if given is None or given.is_meta:
        return
    if isinstance(weights, AdaptedWeights):
        raise UserError(
            f"{weights.name} is a PEFT adapter, and loading a state dict over it would discard some of it. "
            "Use `tune run tt_ext/kd_distributed`, or give a stock recipe the merged model."
        )
    if given.shape != weights.shapes[name]:
        return  # Either load_state_dict refuses the shape, or these are a quantized model's packed bytes.
    given, plain = sharding.whole(given).float().cpu(), weights.read(name).float()
    reordered = plain.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2)
    plain_similarity, reordered_similarity = (
        float(torch.cosine_similarity(given.flatten(), rows.flatten(), dim=0)) for rows in (plain, reordered)
    )
    hint = (
        "Use `tune run tt_ext/kd_distributed`, which takes the same config, or give a stock recipe one of "
        "torchtune's own model builders."
    )
    if reordered_similarity > max(plain_similarity, 0.5):
        raise UserError(
            f"The state dict for {weights.label} has its q and k rows in the order of torchtune's "
            f"checkpointers, but from_pretrained needs Hugging Face's, so its loss would be wrong. {hint}"
        )
    if plain_similarity < 0.5:
        logger.warning(
            f"the state dict does not come from {weights.label}, so from_pretrained cannot check the order of "
            f"its q and k rows. If one of torchtune's checkpointers read it, the loss may be wrong. {hint}"
        )

"""Settings that a builder can get wrong while every tensor still loads."""

import copy

import torch
from torchtune.modules import TransformerDecoder

from tt_ext.errors import UserError
from tt_ext.models.architecture import read_architecture
from tt_ext.models.weights import Weights
from tt_ext.runtime.console import warn


def check_against_config(decoder: TransformerDecoder, weights: Weights, key: str) -> None:
    """A warning, not an error: torchtune runs such a config, and the user may mean it."""
    try:
        shape = read_architecture(weights.folder, weights.label)
    except UserError:
        return  # A family or a format that only torchtune knows.
    way_out = (
        f"Its logits will differ from transformers'. {key}=tt_ext.models.from_pretrained reads the file."
    )
    rope = copy.deepcopy(decoder.layers[0].attn.pos_embeddings)
    if hasattr(rope, "rope_init"):
        rope.max_seq_len = 1
        rope.rope_init()
        ours, theirs = torch.tensor(shape.rope_frequencies), getattr(rope, "theta", None)
        if theirs is not None and (
            ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), 1e-3, 0)
        ):
            warn(
                f"the RoPE base or scaling of {key} is not that of {weights.folder / 'config.json'}. {way_out}"
            )
    if shape.qk_norm:
        warn(f"{weights.label} norms q and k before RoPE, but torchtune's attention does so after. {way_out}")

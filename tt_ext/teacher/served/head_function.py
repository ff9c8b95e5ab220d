"""A model's sizes, and what it does to its head's output, from config.json alone."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tt_ext.errors import UserError
from tt_ext.models.backbone import scale_and_cap
from tt_ext.models.hf import architecture
from tt_ext.runtime.files import read_json

_CHANGES_LOGITS = re.compile(
    r"(?<!attn_)(?<!router_)logits?_(scal|soft)|(lm_head|output)_mult|dim_model_base|mup"
)


class ModelDescription(NamedTuple):
    vocab_size: int
    hidden_size: int
    num_params: int | None
    max_positions: int | None
    is_tied: bool
    scale: float | None  # None if the logits are not known to be a scaled and capped linear map of the states
    soft_cap: float | None


def describe(folder: Path, label: str, fields: dict[str, Any]) -> ModelDescription:
    """`fields` are those of config.json, with its text_config's on top."""
    if read_json(folder / "config.json").get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return _from_fields(label, fields)
    model = architecture.build_on_meta(architecture.read_config(folder, label), torch.float32, label)
    architecture.drop_other_modalities(model)
    head, num_params = model.get_output_embeddings(), sum(p.numel() for p in model.parameters())
    sizes = head.out_features, head.in_features, num_params, architecture.max_positions(model)[0]
    return ModelDescription(*sizes, architecture.is_tied(model), *_measure(model))


def _from_fields(label: str, fields: dict[str, Any]) -> ModelDescription:
    """For a model that only the server has the code of."""
    if not all(isinstance(fields.get(key), int) for key in ("vocab_size", "hidden_size")):
        raise UserError(f"{label}: config.json gives no vocab_size and hidden_size. Name another checkpoint.")
    is_plain = not any(
        _CHANGES_LOGITS.search(key) and value not in (None, 1) for key, value in fields.items()
    )
    rope = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    rope, positions = {"rope_type": rope.get("type")} | rope, fields.get("max_position_embeddings")
    return ModelDescription(
        fields["vocab_size"],
        fields["hidden_size"],
        num_params=None,
        max_positions=positions and architecture.context_length(positions, rope),
        is_tied=fields.get("tie_word_embeddings", True),
        scale=1.0 if is_plain else None,
        soft_cap=None,
    )


class _DecoderOutput:
    """Stands in for any of transformers' output classes. Every field but the states is None."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, _name: str) -> None:
        return None


@torch.no_grad()
def _measure(model: Any) -> tuple[float | None, float | None]:
    """Runs the model's own code after its decoder on known values, to find its logit scale and soft cap."""
    head, tiny, huge = model.get_output_embeddings(), 2.0**-14, 2.0**20
    given = torch.linspace(-60, 60, head.out_features)
    given[:2] = torch.tensor([tiny, huge])
    output = _DecoderOutput(torch.ones(1, 1, head.in_features))
    for decoder in (model.base_model, model.get_decoder()):
        if decoder is not model:
            decoder.forward = lambda *_args, **_kwargs: output
    # It depends on its input, since some models scale the states and not the logits.
    head.forward = lambda states: states[..., :1] * given
    head.weight = torch.nn.Parameter(torch.empty(0))  # Some models move the states to its device.
    try:
        logits = model.eval()(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits.flatten().float()
        scale, largest = float(logits[0]) / tiny, float(logits[1])
    except Exception:  # It has more layers with weights after the decoder.
        return None, None
    soft_cap = float(f"{largest:.7g}") if largest < scale * huge / 2 else None
    scale = 1.0 if abs(scale - 1) < 1e-6 else float(f"{scale:.7g}")
    is_explained = logits.shape == given.shape and torch.allclose(
        scale_and_cap(given, scale, soft_cap), logits, rtol=1e-5, atol=1e-6
    )
    return (scale, soft_cap) if is_explained else (None, None)

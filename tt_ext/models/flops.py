"""The FLOPs that a model needs for a micro-batch, counted from its shapes.

These are model FLOPs, as in the usual definition of MFU: matrix multiplications and attention, without what
activation checkpointing computes again. Attention counts only the keys that a query can see.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from tt_ext.attention.candidates import AttentionSpec
from tt_ext.models.lora import is_adapter

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelFlops:
    """For a model that is trained, each figure includes the backward pass."""

    per_token: int  # the linear layers of all blocks
    per_supervised_token: int  # the head
    per_query_and_key: Mapping[int | None, int]  # attention in all layers with that sliding window, or none
    # The forward pass with the adapters off, for a student that is its own teacher.
    base_model: "ModelFlops | None" = None
    # The forward pass alone, which validation runs and activation checkpointing repeats.
    forward: "ModelFlops | None" = None

    def of_batch(self, tokens: int, supervised_tokens: int, lengths: Sequence[int]) -> int:
        """`tokens` is below the sum of the documents' `lengths` if they share a prefix."""
        return (
            self.per_token * tokens
            + self.per_supervised_token * supervised_tokens
            + self.of_attention(lengths)
        )

    def of_attention(self, lengths: Sequence[int]) -> int:
        return sum(
            flops * _visible_pairs(length, window)
            for window, flops in self.per_query_and_key.items()
            for length in lengths
        )


def count(
    blocks: Sequence[nn.Module],
    head: nn.Module,
    attention: AttentionSpec,
    windows: Sequence[int | None],
    expert_share: float = 1.0,
) -> ModelFlops:
    """Call it before quantizing, which changes the shapes.

    Args:
        windows: the sliding window of each layer that has attention, or None if that layer sees all keys.
        expert_share: the fraction of a layer's routed experts that each token goes to.
    """

    def linear_flops(module: nn.Module, backward: bool, adapters: bool) -> int:
        total = 0.0
        for name, weight in module.named_parameters():
            if weight.dim() >= 2 and (adapters or not is_adapter(f".{name}")):
                # The forward pass, the input's gradient and the weight's gradient are one product each.
                products = 2 + weight.requires_grad if backward else 1
                total += 2 * weight.numel() * products * (expert_share if "experts" in name.split(".") else 1)
        return round(total)

    def model_flops(backward: bool, adapters: bool) -> ModelFlops:
        # Attention has two products forward, and four backward.
        per_layer = 2 * attention.num_heads * attention.head_dim * (6 if backward else 2)
        return ModelFlops(
            sum(linear_flops(block, backward, adapters) for block in blocks),
            linear_flops(head, backward, adapters),
            {window: layers * per_layer for window, layers in Counter(windows).items()},
        )

    return replace(
        model_flops(attention.backward, adapters=True),
        base_model=model_flops(backward=False, adapters=False),
        forward=model_flops(backward=False, adapters=True),
    )


def attention_windows(text_config: Any, window: int | None, num_layers: int) -> list[int | None]:
    """`count`'s `windows`, from a transformers config. Recurrent and convolutional layers have no entry."""
    kinds = getattr(text_config, "layer_types", None)
    if not kinds:
        return [window] * num_layers
    return [
        window if kind == "sliding_attention" else None
        for kind in kinds
        if "attention" in kind and kind != "linear_attention"
    ]


def expert_share(text_config: Any) -> float:
    """`count`'s `expert_share`, from a transformers config."""
    chosen = getattr(text_config, "num_experts_per_tok", None)
    experts = next(filter(None, (getattr(text_config, key, None) for key in _EXPERT_COUNT_KEYS)), None)
    return chosen / experts if isinstance(chosen, int) and isinstance(experts, int) else 1.0


def _visible_pairs(length: int, window: int | None) -> int:
    reach = min(length, window or length)
    return reach * (reach + 1) // 2 + (length - reach) * reach

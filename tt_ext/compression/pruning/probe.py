"""Checks that, before any refit, the pruned model computes what the original does with those parts masked."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tt_ext.compression.pruning.layerwise import LayerwiseModel
from tt_ext.compression.pruning.pruned_model import PrunedModel, Teacher, columns_of
from tt_ext.compression.pruning.sublayers import SUBLAYERS
from tt_ext.errors import UserError
from tt_ext.models.hf.architecture import in_one_line
from tt_ext.runtime.execution_mode import without_tf32

PROBE_TOKENS = 24
_TOLERANCE = 2e-3  # of the largest logit, in fp32


def check_runs_layerwise(teacher: Teacher, tokens: Tensor) -> None:
    model = teacher.model

    def layer_by_layer() -> Tensor:
        hidden = model.arguments(0, tokens)[0]
        for index in range(len(model.blocks)):
            with model.layer_weights(index):
                hidden = model.run_layer(index, tokens, hidden)
        return torch.cat([model.logits(tokens[at], hidden[:, at]) for at in (slice(3), slice(3, None))])

    reason = "its layers pass more than their hidden states to one another"
    _compare(teacher, lambda: model.whole_pass(tokens), layer_by_layer, reason)


def check_equals_masked(pruned: PrunedModel, tokens: Tensor) -> None:
    def of_pruned() -> Tensor:
        model: LayerwiseModel = replace(pruned, refitted=None).layerwise(as_stored=False)
        with model.outer_weights():
            return model.whole_pass(tokens)

    teacher = pruned.teacher
    reason = (
        f"with {pruned.shape.changes_from(teacher.original.shape)}, it does not compute what the original does "
        "with those parts masked. Its layers may depend on their number"
    )
    _compare(teacher, lambda: _masked_logits(pruned, tokens), of_pruned, reason)


@without_tf32()
def _compare(
    teacher: Teacher, expected: Callable[[], Tensor], found: Callable[[], Tensor], reason: str
) -> None:
    try:
        wanted, got = expected(), found()
        error, size = float((wanted - got).abs().max()), float(wanted.abs().max())
    except (UserError, OSError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # A family that does not fit may fail in any way.
        raise teacher.original.refusal(f"{reason} ({in_one_line(failure)})") from failure
    if not error <= _TOLERANCE * size:
        raise teacher.original.refusal(f"{reason} (its logits differ by {error:.2g})")


def _masked_logits(pruned: PrunedModel, tokens: Tensor) -> Tensor:
    """From the teacher's own weights and modules, with hooks alone."""
    teacher, selection = pruned.teacher, pruned.selection
    model, original = teacher.model, teacher.original
    with ExitStack() as stack:

        def mask_input(module: Any, kept: Tensor | None, factor: float = 1.0) -> None:
            def masked(_module: object, inputs: tuple[Tensor]) -> Tensor:
                return inputs[0] * inputs[0].new_zeros(inputs[0].shape[-1]).index_fill_(0, kept, factor)  # type: ignore[arg-type]

            if kept is not None:
                stack.enter_context(module.register_forward_pre_hook(masked))

        def over_kept_channels(norm: Any) -> None:
            if selection.hidden is not None:
                # Scaled so, the mean square over all channels is that over the kept ones.
                factor = (original.text.hidden_size / len(selection.hidden)) ** 0.5
                mask_input(norm, selection.hidden, factor)
                stack.enter_context(norm.register_forward_hook(lambda _, __, output: output / factor))

        if original.has_widths:
            over_kept_channels(model.module.get_submodule(teacher.final_norm))
            for layer in selection.layers:
                block, heads = model.blocks[layer], selection.heads.get(layer)
                kept = (
                    None if heads is None else columns_of(heads, original.head_dim),
                    selection.mlp.get(layer),
                )
                for names, columns in zip(SUBLAYERS[original.is_gemma], kept, strict=True):
                    mask_input(block.get_submodule(f"{names.body}.{names.output}"), columns)
                    for name in filter(None, (names.norm, names.post_norm)):
                        over_kept_channels(block.get_submodule(name))
        return model.whole_pass(tokens, set(range(len(model.blocks))) - set(selection.layers))

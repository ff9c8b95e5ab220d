"""Checks that a recurrent layer's kernels keep documents apart when they are given the boundaries.

A kernel may drop an argument that it does not know, and transformers' older fallbacks ignore them. The model's probe
would not always notice: in half precision a leak can hide in the rounding, and Mamba's layers call other kernels
in training. Nor can NaN show a leak here, since mamba-ssm masks by multiplying with zero.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tt_ext.models.hf.architecture import in_one_line
from tt_ext.models.hf.recurrent import LayerCall, PackedDocuments

# Qwen3.5 and its like take the first. Kimi's layers pass their arguments on to the kernel, which takes the second.
CU_SEQLENS_NAMES = ("cu_seq_lens_q", "cu_seqlens")
# The first document fills whole chunks of any scan, so that not even its rounding can reach the others.
_LENGTHS = (256, 9, 2, 21)
_MIN_TOLERANCE = 5e-3  # Triton multiplies fp32 in TF32.
_ROUNDINGS = 4


def boundary_fault(layer: nn.Module, call: LayerCall, cu_seqlens_name: str, is_trained: bool) -> str | None:
    """Why the layer cannot be given boundaries under this name, if it cannot. `call` is of any one document."""
    was_training = layer.training
    try:
        for is_training in (False, True) if is_trained else (False,):
            layer.training = is_training  # Its children keep their mode, so no dropout runs.
            if fault := _fault(call, cu_seqlens_name, with_gradients=is_training):
                return fault
    except Exception as error:  # Newer versions of transformers say so if the kernels are missing.
        return f"they do not run, which is usual without their GPU kernels ({in_one_line(error)})"
    finally:
        layer.training = was_training
    return None


def _fault(call: LayerCall, cu_seqlens_name: str, with_gradients: bool) -> str | None:
    states = next(x for x in (*call.args, *call.kwargs.values()) if isinstance(x, Tensor))
    documents, first, last = PackedDocuments(_LENGTHS, states.device), _LENGTHS[0], _LENGTHS[-1]
    tokens = np.random.RandomState(0).randint(call.shape[1], size=documents.shape)
    others = tokens.copy()
    others[:, :first] = (tokens[:, :first] + 1) % call.shape[1]
    packed, changed = (call.on_tokens(torch.from_numpy(x).to(states.device)) for x in (tokens, others))

    def bounded(one: LayerCall) -> Any:
        return documents.with_boundaries(one, cu_seqlens_name)

    found = _main_output(bounded(packed))
    if not torch.equal(found[:, first:], _main_output(bounded(changed))[:, first:]):
        return "they pass state from one document into the next"
    if torch.equal(_main_output(packed())[:, first:], _main_output(changed())[:, first:]):
        return (
            "they cannot be checked, since no state shows without them either"  # Training could change that.
        )
    pairs = [(found, _main_output(documents.as_rows(packed)))]
    if with_gradients:
        gradient = _gradient(bounded, packed, last)
        pairs.append((gradient, _gradient(documents.as_rows, packed, last)))
        if gradient[:, :-last].any():
            return "they pass gradients from one document into the one before"
    device_type = states.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else found.dtype
    tolerance = max(_MIN_TOLERANCE, _ROUNDINGS * torch.finfo(dtype).eps)
    for ours, expected in pairs:
        ours, expected = ours[:, first:].float(), expected[:, first:].float()
        if not (ours - expected).norm() <= tolerance * expected.norm():
            return "they give other results than for each document alone"
    return None


def _gradient(run: Callable[[LayerCall], Any], call: LayerCall, last: int) -> Tensor:
    """Of the last tokens' outputs, with respect to the hidden states. No weight's `grad` changes."""
    inputs: list[Tensor] = []

    def as_input(x: Tensor) -> Tensor:
        if x.is_floating_point() and not inputs:
            inputs.append(x := x.detach().requires_grad_())
        return x

    with torch.enable_grad():
        output = _main_output(run(call.changing(as_input, call.shape)))[:, -last:]
        signs = np.random.RandomState(0).choice([-1.0, 1.0], tuple(output.shape))
        return torch.autograd.grad(output, inputs, torch.from_numpy(signs).to(output))[0]


def _main_output(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output

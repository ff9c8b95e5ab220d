"""`qat.calibration_tokens`: a better start for training than rounding each weight to its nearest code.

Each layer is rounded by GPTQ (arXiv 2210.17323): one input at a time, with its error made up for by the weights that
are not rounded yet. As in GuidedQuant (arXiv 2505.07004), a token counts as much as the model's output depends on
the layer at that token. The scales are searched first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tt_ext.attention.packed import PackedAttention
from tt_ext.compression.formats import Format
from tt_ext.compression.schemes import layout_of
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Document
from tt_ext.models.interface import CausalLM
from tt_ext.runtime import sharding
from tt_ext.runtime.console import progress
from tt_ext.runtime.execution_mode import ExecutionMode, without_tf32
from tt_ext.runtime.world import World

_SCALE_FACTORS = (1.0, 1.04, 1.02, 0.98, 0.96, 0.94, 0.92, 0.9, 0.87, 0.84, 0.8)  # of the format's own scale
# Added to the Hessian's diagonal, as a share of each entry. A share of their mean would be set by a few outliers.
_DAMPING = 0.1
_COLUMNS = 32  # between two matrix products
_LOGIT_ROWS = 256
# The Hessians of one pass take the place of the optimizer's state and the rounded copy, which do not exist yet.
_SPARE_VALUES_PER_WEIGHT = 3


def calibrate(
    model: CausalLM, microbatches: Sequence[list[Document]], mode: ExecutionMode, world: World, seed: int
) -> None:
    """Sets the linear layers' weights and scales. Every rank calls it, with as many micro-batches of its own."""
    qat, mode = model.config.qat, replace(mode, compile=False)  # Hooks do not run in a compiled block.
    assert qat.scheme is not None
    format = layout_of(model.backbone, qat.scheme, qat.group_size).layers
    for layers in _groups(model):
        hessians = _hessians(model, layers, microbatches, mode, world, seed)
        for layer in progress("Rounding", iterable=layers, leave=False, delay=2):
            world.watchdog.progress("calibrating")
            hessian, shard = world.sum(hessians.pop(layer)), sharding.local(layer.weight)
            with without_tf32():
                codes, scales = fit(shard.to(world.device), hessian, format)
            # In the middle of its code's range, a weight moves on to another only if the gradient keeps to one side.
            shard.copy_((codes.unflatten(1, (-1, format.block_size)) * scales[..., None]).flatten(1))
            sharding.local(layer.weight_step).copy_(scales)


def _groups(model: CausalLM) -> Iterator[list[Any]]:
    """The layers of each pass over the data. Every rank finds the same."""
    weights = sum(parameter.numel() for parameter in model.trainable().values())
    room = _SPARE_VALUES_PER_WEIGHT * weights / (model.sharding.shard_size if model.sharding else 1)
    room = 0 if model.config.fsdp_cpu_offload else room
    group: list[Any] = []
    for block in model.blocks():
        layers: list[Any] = [module for module in block.modules() if hasattr(module, "weight_step")]
        if group and sum(layer.weight.shape[1] ** 2 for layer in (*group, *layers)) > room:
            yield group
            group = []
        group += layers
    yield group


def _hessians(
    model: CausalLM,
    layers: Sequence[Any],
    microbatches: Sequence[list[Document]],
    mode: ExecutionMode,
    world: World,
    seed: int,
) -> dict[nn.Module, Tensor]:
    """For each layer, the sum over tokens of x xᵀ, times the squared gradient at its output."""
    hessians = {layer: torch.zeros(2 * [layer.weight.shape[1]], device=world.device) for layer in layers}

    def add(layer: nn.Module, inputs: list[Tensor], gradient: Tensor) -> None:
        norms = gradient.flatten(0, -2).float().norm(dim=1, keepdim=True)
        weighted = (inputs.pop().flatten(0, -2) * norms).nan_to_num_(0, 0, 0)  # fp16 may overflow.
        hessians[layer].addmm_(weighted.T, weighted)

    def watch(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(add, layer, [args[0].detach()]))

    # Asking for this gradient alone skips those of the layers' weights, but FSDP needs them all.
    embedding = model.module.get_parameter(f"{model.backbone.embedding_name}.weight")
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watch))
        for number, documents in enumerate(
            progress("Calibrating", iterable=microbatches, leave=False, delay=2)
        ):
            world.watchdog.progress("calibrating")
            torch.manual_seed(seed + number * world.size + world.rank)  # the same on any number of ranks
            batch = Batch.of(documents, world.device)
            model.set_gradient_sync(True)
            backend = model.attention if mode.fast_attention else PackedAttention
            # On the root, which runs the weights as they are.
            hidden = model.root.hidden_states(batch, batch.layout(backend(batch.lengths)), mode)
            logits = model.head(mode).logits
            gradients = [_gradient(logits, chunk) for chunk in hidden.detach().split(_LOGIT_ROWS)]
            hidden.backward(torch.cat(gradients), inputs=None if model.sharding else [embedding])
    model.module.zero_grad()
    return hessians


def _gradient(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Of the loss on tokens that the model itself draws. Its square is, on average, the curvature of the KL."""
    logits = head(hidden.requires_grad_())
    probabilities = logits.detach().float().softmax(-1)
    totals = probabilities.cumsum(-1)
    draws = torch.rand(len(totals), 1, device=totals.device) * totals[:, -1:]
    drawn = torch.searchsorted(totals, draws).clamp_(max=totals.shape[1] - 1)
    probabilities.scatter_add_(1, drawn, torch.full_like(draws, -1))
    return torch.autograd.grad(logits, hidden, probabilities.to(logits.dtype))[0]


def fit(weight: Tensor, hessian: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """4-bit codes and scales, in fp32, that keep trace(error · hessian · errorᵀ) low. Rows are independent."""
    order = hessian.diagonal().argsort(
        descending=True, stable=True
    )  # The inputs that matter most come first.
    feedback, costs = _factors(hessian[order][:, order])
    scales = _best_scales(weight, costs[order.argsort()], format)
    steps = scales.repeat_interleave(format.block_size, dim=1).T[order]
    inverses, originals = steps.reciprocal().nan_to_num_(0, 0, 0), weight.T[order]
    codes, errors = originals.clone(), torch.empty_like(originals)  # A code holds its target until its turn.
    for start in range(0, len(order), _COLUMNS):
        end = start + _COLUMNS
        codes[start:end].addmm_(feedback[:start, start:end].T, errors[:start])
        for i in range(start, min(end, len(order))):
            code = codes[i].mul_(inverses[i]).round_().clamp_(-8, 7)
            error = torch.addcmul(originals[i], code, steps[i], value=-1, out=errors[i])
            codes[i + 1 : end].addr_(feedback[i, i + 1 : end], error)
    return codes[order.argsort()].T, scales


def _factors(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """U and d of U diag(d) Uᵀ, with U upper triangular and ones on its diagonal, for the damped Hessian."""
    sizes = hessian.diagonal().sqrt()
    sizes = torch.where(
        sizes.amax() > 0, sizes.clamp(min=1e-8 * sizes.amax()), 1
    )  # An input may be always zero.
    correlations = (hessian / sizes / sizes[:, None]).fill_diagonal_(1 + _DAMPING)
    # On the host, since the null GPU cannot check cuSOLVER's calls.
    lower, failed = torch.linalg.cholesky_ex(correlations.flip(0, 1).cpu())
    if failed:  # The Hessian has overflowed, so each weight goes to its nearest code.
        return torch.zeros_like(hessian), torch.ones_like(sizes)
    upper = lower.to(sizes.device).flip(0, 1) * sizes[:, None]
    return upper / upper.diagonal(), upper.diagonal().square()


def _best_scales(weight: Tensor, costs: Tensor, format: Format) -> Tensor:
    """`costs` has, for each input, what is left of a squared error when the later ones have made up for it."""
    blocks, costs = weight.unflatten(1, (-1, format.block_size)), costs.view(-1, format.block_size)
    extremes = format.extremes(blocks)
    best, least = torch.zeros_like(extremes), torch.full_like(extremes, torch.inf)
    for factor in _SCALE_FACTORS:
        scales = format.scales(extremes * factor, None).float()
        error = (blocks / scales).round_().clamp_(-8, 7).mul_(scales).sub_(blocks)
        cost = error.square_().mul_(costs).sum(-1, keepdim=True)
        best, least = torch.where(cost < least, scales, best), least.fmin(cost)
    return best[..., 0]

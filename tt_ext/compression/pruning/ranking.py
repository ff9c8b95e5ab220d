"""Which layers, hidden channels, heads and MLP channels to keep, judged by their activations."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from tt_ext.compression.pruning.layerwise import Workspace, embed, run_layers
from tt_ext.compression.pruning.pruned_model import Teacher, columns_of
from tt_ext.compression.pruning.shape import Original
from tt_ext.compression.pruning.sublayers import SUBLAYERS
from tt_ext.runtime.execution_mode import without_tf32

_ROUNDS = 16  # in which MLP channels are removed; the others are ranked again after each


class Importance(NamedTuple):
    layers: list[float]
    hidden: Tensor | None


def measure_importance(teacher: Teacher, documents: Sequence[Tensor], workspace: Workspace) -> Importance:
    """As in Minitron (arXiv 2407.14679).

    A layer counts by how far it turns its input. A hidden channel counts by the mean size, within a document, of
    what the norms make of it, and then by the L2 norm of that over documents.
    """
    model, original = teacher.model, teacher.original
    turns = torch.zeros(len(model.blocks), device=teacher.device)
    squares = torch.zeros(len(model.blocks), 2, original.shape.hidden_size or 0, device=teacher.device)

    def watch(index: int, before: Tensor, after: Tensor) -> None:
        turns[index] += (1 - torch.cosine_similarity(before, after, dim=-1)).mean()

    with ExitStack() as stack:
        for index, block in enumerate(model.blocks if original.has_widths else ()):
            for total, names in zip(squares[index], SUBLAYERS[original.is_gemma], strict=True):

                def add(_module: object, _inputs: object, output: Tensor, total: Tensor = total) -> None:
                    total += output[0].abs().mean(0).square()

                stack.enter_context(block.get_submodule(names.norm).register_forward_hook(add))
        embed(model, documents, states := workspace.file(stack))
        run_layers(model, range(len(model.blocks)), documents, states, workspace, watch)
    return Importance(turns.tolist(), squares.sqrt().sum((0, 1)) if original.has_widths else None)


def largest(scores: Tensor, count: int) -> Tensor:
    """The numbers of the largest along the last dimension, in rising order."""
    return scores.argsort(descending=True, stable=True)[..., :count].sort().values


def choose_layers(original: Original, scores: Sequence[float], count: int) -> list[int]:
    best, kinds = largest(torch.tensor(scores, device="cpu"), count).tolist(), original.layer_kinds()
    if original.may_keep(best):
        return best
    # by_length[n] is the best choice of n layers so far whose kinds are those of the first n.
    by_length: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for layer, (kind, score) in enumerate(zip(kinds, scores, strict=True)):
        for length, (total, kept) in list(by_length.items()):
            if kind == kinds[length] and (
                length + 1 not in by_length or total + score > by_length[length + 1][0]
            ):
                by_length[length + 1] = total + score, [*kept, layer]
    return by_length[count][1]


@without_tf32()
def choose_inputs(
    weight: Tensor, gram: Tensor, width: int, groups: int, count: int, damping: Tensor | None
) -> Tensor:
    """The units of a linear layer's input to keep: `count` in each of `groups`, each of `width` columns.

    A unit counts by the squared error that the layer's output has without it. With `damping` for the diagonal of
    the inputs' Gram matrix, that is the error which is left once the other units have made up for it, as in the
    Optimal Brain Surgeon. So of two units that say the same, one is kept.
    """
    units = len(gram) // width
    starts = torch.arange(0, units, units // groups, device=gram.device)[:, None]

    def own_blocks(matrix: Tensor) -> Tensor:
        return matrix.view(units, width, units, width).diagonal(0, 0, 2).permute(2, 0, 1)

    def errors(weight: Tensor, blocks: Tensor) -> Tensor:
        if width == 1:  # Many times as fast as a batch of 1 x 1 products.
            return (weight.square().sum(0) * blocks.flatten()).view(groups, -1)
        by_unit = weight.view(-1, units, width).transpose(0, 1)
        return ((by_unit @ blocks) * by_unit).sum((1, 2)).view(groups, -1)

    if damping is None:
        return (largest(errors(weight, own_blocks(gram)), count) + starts).flatten()
    damped = gram.clone()
    damped.diagonal().add_(damping)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(damped).L).contiguous()
    del damped
    weight, surplus = weight.clone(), units // groups - count
    is_kept = torch.ones(groups, units // groups, device=gram.device)
    for done in range(0, surplus, step := -(-surplus // _ROUNDS)):
        blocks = own_blocks(inverse)
        scores = errors(weight, blocks.reciprocal() if width == 1 else torch.linalg.inv_ex(blocks).inverse)
        dropped = largest(
            torch.where(is_kept > 0, -scores.nan_to_num(), -torch.inf), min(step, surplus - done)
        )
        is_kept.scatter_(1, dropped, 0)
        columns = columns_of((dropped + starts).flatten(), width)
        feedback = torch.linalg.solve_ex(inverse[columns][:, columns], inverse[columns]).result
        weight.addmm_(weight[:, columns], feedback, alpha=-1)
        inverse.addmm_(inverse[:, columns], feedback, alpha=-1)
    return (largest(is_kept, count) + starts).flatten()

"""Ridge regression towards the weights that a layer has already, kept only if it helps on held-out documents."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tt_ext.runtime.execution_mode import without_tf32

Pairs = Callable[[int], tuple[Tensor, Tensor]]  # a document's inputs and targets: [tokens, width] each

# The strengths that are tried, as multiples of the number of inputs over the number of tokens. A stronger one may
# fit a held-out layer better, but its bias adds up over the layers, and the KL rises.
_RIDGES = (0.3, 1.0, 3.0)
_LEAST_RIDGE = 1e-3  # keeps the Gram matrix invertible in fp32


class LinearFit:
    """Its memory does not depend on the number of documents."""

    def __init__(self, pairs: Pairs, fitted: Sequence[int], held_out: Sequence[int]) -> None:
        self.pairs, self.held_out, self.tokens = pairs, held_out, 0
        for number in fitted:
            inputs, targets = pairs(number)
            if not self.tokens:
                self.gram = inputs.new_zeros(inputs.shape[1], inputs.shape[1])
                self.cross = inputs.new_zeros(inputs.shape[1], targets.shape[1])
            self.gram.addmm_(inputs.T, inputs)
            self.cross.addmm_(inputs.T, targets)
            self.tokens += len(inputs)

    def damping(self, ridge: float = 1.0) -> Tensor:
        """For the Gram matrix's diagonal. Its median holds back an input that these documents happen not to use."""
        sizes = self.gram.diagonal()
        floor = sizes.median().clamp(min=1e-6 * sizes.mean()).clamp(min=torch.finfo(sizes.dtype).tiny)
        return (sizes + floor) * max(_LEAST_RIDGE, ridge * len(sizes) / self.tokens / 2)

    def solve(self, start: Tensor, kept: Tensor | None = None) -> Tensor | None:
        """A better weight than `start` for the inputs `kept`, or None if the held-out documents show none."""
        columns = slice(None) if kept is None else kept
        gram = self.gram[columns][:, columns]
        with without_tf32():  # a small difference of large sums
            residual = self.cross[columns] - gram @ start.T
        options = [start]
        for ridge in _RIDGES:
            damped = gram.clone()
            damped.diagonal().add_(self.damping(ridge)[columns])
            options.append(start + torch.cholesky_solve(residual, torch.linalg.cholesky_ex(damped).L).T)
        errors = start.new_zeros(len(options))
        for inputs, targets in map(self.pairs, self.held_out):
            inputs = inputs[:, columns]
            errors += torch.stack([(inputs @ weight.T - targets).square().sum() for weight in options])
        return options[best] if (best := _least(errors)) else None


def fit_gains(pairs: Pairs, fitted: Sequence[int], held_out: Sequence[int]) -> Tensor | None:
    """A factor for each channel that brings the inputs closer to the targets, or None."""
    cross, squares = sum(torch.stack([(x * y).sum(0), x.square().sum(0)]) for x, y in map(pairs, fitted))  # type: ignore[misc]
    gains = torch.where(squares > 0, cross / squares, 1)
    errors = sum(
        torch.stack([(x - y).norm() ** 2, (x * gains - y).norm() ** 2]) for x, y in map(pairs, held_out)
    )
    return gains if _least(errors) else None  # type: ignore[arg-type]


def _least(errors: Tensor) -> int:
    """The first in a tie, and never one that is NaN."""
    values = errors.nan_to_num(torch.inf).tolist()
    return values.index(min(values))

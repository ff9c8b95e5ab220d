"""What the training step knows of a loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


@dataclass(frozen=True)
class HiddenStates:
    """A model's logits at the supervised tokens, not yet multiplied out."""

    hidden: Tensor  # [rows, dim]
    head: Callable[[Tensor], Tensor]  # [n, dim] -> new logits [n, vocabulary]
    trained: Sequence[Tensor] = ()  # the head's parameters that need a gradient

    def logits(self, rows: slice = slice(None), student: Tensor | None = None) -> Tensor:
        """A teacher that knows only its top tokens needs the student's logits to fill in the rest."""
        return self.head(self.hidden[rows])


LossWeights = tuple[float, float]
"""What the class loss and the divergence of each row count for."""

ChunkResult = tuple[Tensor, Tensor, Tensor | None]
"""The class loss and the divergence by row, and the gradient in the student's logits if it was asked for."""


class LossOutput(NamedTuple):
    loss: Tensor  # the weighted sum of the two sums; call backward on it
    sums: Tensor  # float64 [2], detached: class loss and divergence, summed over the rows


class Objective(Protocol):
    def __call__(
        self, student: HiddenStates, teacher: HiddenStates, targets: Tensor, weights: LossWeights
    ) -> LossOutput: ...

"""Embedding and head rows that are trained beside LoRA, and how to find the tokens that need it.

A base model has rows for its chat template's tokens, but pretraining never saw them. LoRA leaves those rows
frozen, so the student cannot tell its end-of-turn token from the other unused tokens, and never stops.
"""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tt_ext.models.weights import Weights, row_blocks
from tt_ext.runtime import sharding
from tt_ext.runtime.files import read_json

TrainTokens = Literal["auto"] | list[str | int] | None

# The distance to the nearest other row, or to zero, as a share of a row's norm. For SmolLM2-135M's template
# tokens it is 0.02 in the base model and 0.12 after instruction tuning. For words it is above 0.3.
_UNLEARNED_DISTANCE = 0.05
# Such a token starts some 25 nats too unlikely, and Adam moves each value of its row by about the learning rate a step.
# SmolLM2's values are six times Llama's or Qwen's, so a rate that closes the gap in ten steps is a share of their size.
_RELATIVE_LR, _MAX_LR_FACTOR = 0.04, 20.0


class TokenRows(nn.Module):
    """What training adds to some rows of a frozen [vocab_size, hidden_size] matrix."""

    ids: Tensor
    disabled = False  # as on a LoRA layer
    is_merged = (
        False  # If so, the matrix has `delta` in it while it runs, and only the gradient is left to add.
    )

    def __init__(self, ids: Sequence[int], hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("ids", torch.tensor(ids, device="cpu"), persistent=False)
        # One column for each token: FSDP2 splits the first dimension, and there may be fewer tokens than ranks.
        self.delta = nn.Parameter(torch.empty(hidden_size, len(ids), dtype=torch.float32, device="meta"))

    def add_to_embeddings(self, embeddings: Tensor, tokens: Tensor) -> Tensor:
        if self.disabled:
            return embeddings
        # A product with a one-hot matrix needs no host sync, and gives every rank a gradient to reduce.
        one_hot = (tokens[..., None] == self.ids).to(embeddings.dtype)
        return embeddings + F.linear(one_hot, self._added().to(embeddings.dtype))

    def add_to_logits(self, logits: Tensor, hidden: Tensor) -> Tensor:
        """In place, since the logits are large."""
        if self.disabled:
            return logits
        extra = F.linear(hidden, self._added().T.to(hidden.dtype))
        return logits.index_add_(-1, self.ids, extra.to(logits.dtype))

    def _added(self) -> Tensor:
        return self.delta - self.delta.detach() if self.is_merged else self.delta

    def trained_rows(self, matrix: Tensor) -> Tensor:
        """The new values of those rows of the whole `matrix`, in fp32. This is a collective."""
        return matrix[self.ids].float() + sharding.whole(self.delta).T


def unlearned_tokens(weights: Weights, names: Sequence[str], candidates: Sequence[int]) -> list[int]:
    """The candidates whose row shows no sign of training, in any of the matrices `names` that is stored."""
    initial_std = read_json(weights.folder / "config.json").get("initializer_range", 0.02)
    found = [_unlearned(weights, name, candidates, initial_std) for name in names if name in weights.shapes]
    return [token for token, *flags in zip(candidates, *found, strict=True) if any(flags)]


def unlearned_lr_factor(weights: Weights, head: str, lr: float) -> float:
    """The multiple of the run's learning rate for rows of the matrix `head` that were never learned."""
    size = weights.read(head, row_blocks(1)[0]).float().square().mean().sqrt().item()
    return min(_MAX_LR_FACTOR, max(1.0, _RELATIVE_LR * size / lr))


def _unlearned(weights: Weights, name: str, ids: Sequence[int], initial_std: float) -> list[bool]:
    vocab_size, hidden_size = weights.shapes[name]
    rows = torch.cat([weights.read(name, slice(token, token + 1)) for token in ids]).float()
    nearest, total, norms = torch.full((len(ids),), torch.inf), torch.zeros(hidden_size), []
    for part in row_blocks(vocab_size):
        block = weights.read(name, part).float()
        is_itself = torch.tensor(ids)[:, None] == torch.arange(part.start, part.start + len(block))
        nearest = nearest.minimum(torch.cdist(rows, block).masked_fill(is_itself, torch.inf).amin(1))
        total += block.sum(0)
        norms.append(block.norm(dim=1))
    norm, usual_norm = rows.norm(dim=1), torch.cat(norms).median()
    # transformers' resize_token_embeddings gives a new token the mean row.
    nearest = nearest.minimum((rows - total / vocab_size).norm(dim=1))
    is_copy, is_zero = nearest < _UNLEARNED_DISTANCE * norm, norm < _UNLEARNED_DISTANCE * usual_norm
    # A row that still has its initial size stands out only if training has changed the size of the others.
    initial_norm = initial_std * hidden_size**0.5
    others_changed = not 2 / 3 < usual_norm / initial_norm < 3 / 2
    is_untouched = ((norm / initial_norm - 1).abs() < 3 / (2 * hidden_size) ** 0.5) & others_changed
    return (is_copy | is_zero | is_untouched).tolist()

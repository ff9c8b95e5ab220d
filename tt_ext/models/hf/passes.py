"""The calls of a transformers model: one packed sequence, padded rows of one document each, or a decoding step."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tt_ext.attention.packed import PackedAttention
from tt_ext.data.batch import Batch
from tt_ext.data.samples import Document
from tt_ext.models.backbone import Root
from tt_ext.runtime.execution_mode import ExecutionMode

_MAX_PADDING = 0.2  # of a pass's tokens
# The newest transformers has one name for every model's cache. Older versions have one of the other two.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Pass:
    """One call of the model. Its indices count the tokens of all rows, one row after another."""

    tokens: Tensor  # [rows, s]
    output_indices: Tensor  # the tokens whose hidden states are wanted
    real_indices: Tensor  # where each token of each document is: no padding, and shared prefixes repeated
    inputs: dict[str, Any] = field(default_factory=dict)  # further arguments of the model's forward pass
    attention: PackedAttention | None = None  # for a packed sequence
    batch: Batch | None = None  # for a packed sequence: its documents, for the recurrent layers
    while_running: Callable[[], AbstractContextManager[None]] = (
        nullcontext  # tells the guard's hooks its rows
    )


class PassOutput(NamedTuple):
    hidden: Tensor  # [n, hidden_size]: what the model gave its head, at each pass's `output_indices`
    router_loss: Tensor | None  # over all passes' real tokens
    model_output: Any  # of the last pass, with the root's `stand_in_logits` in place of the head's


def packed_pass(batch: Batch, attention: PackedAttention) -> Pass:
    # Without a padding mask, transformers would look for documents in the positions, with a host sync.
    inputs = {"position_ids": batch.positions, "attention_mask": torch.ones_like(batch.tokens)}
    return Pass(batch.tokens, batch.loss_indices, batch.expand_index, inputs, attention, batch)


def group_by_length(lengths: Sequence[int], max_padded_length: int | None) -> list[list[int]]:
    """Documents of similar length share a pass. One longer than `max_padded_length` has its own."""
    groups: list[list[int]] = []
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if groups:
            widened = [lengths[member] for member in (*groups[-1], number)]
            may_pad = max_padded_length is None or widened[0] <= max_padded_length
            if may_pad and sum(widened) >= (1 - _MAX_PADDING) * widened[0] * len(widened):
                groups[-1].append(number)
                continue
        groups.append([number])
    return groups


def padded_pass(
    documents: Sequence[Document],
    group: Sequence[int],
    device: torch.device,
    running_rows: list[int | None] | None = None,
) -> Pass:
    """Padding is on the right, where a causal model needs no mask for it. An empty group gives no output."""
    width = max((len(documents[number].tokens) for number in group), default=2)
    tokens = np.zeros((max(1, len(group)), width), np.int64)
    is_real, is_output = np.zeros_like(tokens, bool), np.zeros_like(tokens, bool)
    for row, number in enumerate(group):
        doc = documents[number]
        tokens[row, : len(doc.tokens)] = doc.tokens
        is_real[row, : len(doc.tokens)] = True
        is_output[row, : len(doc.tokens) - 1] = doc.supervised[1:]
    arrays = (tokens, np.flatnonzero(is_output), np.flatnonzero(is_real))
    on_device = [torch.from_numpy(array).to(device, non_blocking=True) for array in arrays]
    rows = [] if running_rows is None else running_rows

    @contextmanager
    def while_running() -> Iterator[None]:
        rows.extend(group)
        if not group:
            rows.append(None)
        try:
            yield
        finally:
            rows.clear()

    return Pass(on_device[0], on_device[1], on_device[2], while_running=while_running)


def batch_order(
    documents: Sequence[Document], groups: Sequence[Sequence[int]], device: torch.device
) -> Tensor:
    """The index that puts the passes' concatenated outputs in the order of the batch's targets."""
    numbers = np.array([number for group in groups for number in group], np.int64)
    counts = np.array([documents[number].supervised.sum() for number in numbers], np.int64)
    return torch.from_numpy(np.argsort(np.repeat(numbers, counts), kind="stable")).to(device)


def cache_argument(model: Any) -> str | None:
    """The name under which a model's forward pass takes its cache, if it takes one."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in _CACHE_NAMES if name in parameters), None)


class OwnCacheDecoder:
    """A `Decoder` on one left-padded batch, as in transformers' `generate`. The probe says whether it is exact."""

    def __init__(
        self, root: Root, prompts: Sequence[np.ndarray], mode: ExecutionMode, device: torch.device
    ) -> None:
        self.root, self.mode = root, mode
        width = max(len(prompt) for prompt in prompts)
        padded = np.stack([np.pad(prompt.astype(np.int64), (width - len(prompt), 0)) for prompt in prompts])
        is_real = np.arange(width) >= np.array([[width - len(prompt)] for prompt in prompts])
        self._prompts, self._mask = (torch.from_numpy(x).long().to(device) for x in (padded, is_real))
        self._cache: Any = None
        self._cache_name = cache_argument(root.module) or "cache"

    def start(self) -> Tensor:
        return self._run(self._prompts)

    def keep(self, slots: list[int]) -> None:
        index = torch.tensor(slots, device=self._mask.device)
        self._mask = self._mask[index]
        self._cache.reorder_cache(index)

    def append(self, tokens: Tensor) -> Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)[:, None]], dim=1)
        return self._run(tokens[:, None])

    def _run(self, tokens: Tensor) -> Tensor:
        rows, width = tokens.shape
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        inputs = {
            "attention_mask": self._mask,
            "position_ids": positions,
            self._cache_name: self._cache,
            "use_cache": True,
        }
        last_tokens = torch.arange(1, rows + 1, device=tokens.device) * width - 1
        output = self.root([Pass(tokens, last_tokens, last_tokens, inputs)], self.mode)
        self._cache = getattr(output.model_output, self._cache_name)
        return output.hidden

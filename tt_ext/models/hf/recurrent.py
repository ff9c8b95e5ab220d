"""Keeps the documents of a packed sequence apart in the layers that mix tokens and are not attention.

Only these layers need to know where a document ends. Their kernels take the boundaries as arguments, where those
are installed and the probe finds that they work. Otherwise each document is a row of the layer's input.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tt_ext.data.batch import Batch
from tt_ext.models.hf.passes import group_by_length

# Nearly every recurrent layer holds a short convolution. These are the others, but for xLSTM's:
# that model cuts a long sequence into pieces by itself, which the probe's short documents would not show.
_WITHOUT_CONVOLUTION = re.compile(r"(LightningAttention|RwkvSelfAttention|RwkvFeedForward)$")


def find_recurrent_layers(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The outermost ones. If this misses one, the probe finds the leak, and the model runs unpacked."""

    def within(module: nn.Module) -> list[nn.Module]:
        widths = [child.kernel_size[0] for child in module.children() if isinstance(child, nn.Conv1d)]
        if max(widths, default=1) > 1 or _WITHOUT_CONVOLUTION.search(type(module).__name__):
            return [module]
        return [layer for child in module.children() for layer in within(child)]

    children = (child for block in blocks for child in block.children())
    return list(dict.fromkeys(layer for child in children for layer in within(child)))


class LayerCall(NamedTuple):
    """A layer's `forward` with its arguments. Those of shape [*shape, ...] have an entry for each token."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: tuple[int, ...]  # rows, and tokens in each

    def __call__(self, **more: Any) -> Any:
        return self.forward(*self.args, **(self.kwargs | more))

    def changing(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> "LayerCall":
        """Applies `change` to each argument that has an entry for each token. It gives them `shape`."""
        args = _map_tokens(change, self.args, self.shape)
        kwargs = {name: _map_tokens(change, value, self.shape) for name, value in self.kwargs.items()}
        return LayerCall(self.forward, args, kwargs, shape)

    def on_tokens(self, index: Tensor) -> "LayerCall":
        """From one row, to those of `index`: [rows, tokens]."""
        return self.changing(partial(_select, index=index), tuple(index.shape))


class _Rows(NamedTuple):
    groups: list[list[int]]
    inputs: list[Tensor]  # for each group, [documents, width]: where each token is in the packed sequence
    outputs: Tensor  # [1, s]: where each token of the packed sequence is among all groups' tokens


class PackedDocuments:
    """The two ways to run a recurrent layer on one packed sequence. All layers share its indices."""

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        shared_prefixes: tuple[Tensor, Tensor] | None = None,
        running_rows: list[int | None] | None = None,
    ) -> None:
        """`shared_prefixes` is a `Batch`'s `expand_index` and `unique_index`, and `running_rows` is its too."""
        self.lengths, self.device, self._shared_prefixes = lengths, device, shared_prefixes
        self._running_rows = [] if running_rows is None else running_rows
        self.shape = (1, sum(lengths) if shared_prefixes is None else len(shared_prefixes[1]))

    @classmethod
    def of(cls, batch: Batch) -> "PackedDocuments":
        is_shared = len(batch.unique_index) < len(batch.expand_index)
        shared_prefixes = (batch.expand_index, batch.unique_index) if is_shared else None
        return cls(batch.lengths, batch.tokens.device, shared_prefixes, batch.running_rows)

    def with_boundaries(self, call: LayerCall, cu_seqlens_name: str) -> Any:
        """One call, whose kernels start afresh at each document."""
        seq_idx, cu_seqlens = self._boundaries
        boundaries = {"seq_idx": seq_idx, cu_seqlens_name: cu_seqlens}
        if self._shared_prefixes is None:
            return call(**boundaries)
        expand_index, unique_index = self._shared_prefixes
        expanded = call.on_tokens(expand_index[None])
        return _map_tokens(partial(_select, index=unique_index[None]), expanded(**boundaries), expanded.shape)

    def as_rows(self, call: LayerCall) -> Any:
        """Documents of similar length share a call, since a scan takes no more steps for many rows than for one."""
        groups, inputs, output_index = self._rows
        outputs = []
        for group, index in zip(groups, inputs, strict=True):
            self._running_rows[:] = group
            try:
                outputs.append(call.on_tokens(index)())
            finally:
                self._running_rows.clear()

        def join(*parts: Any) -> Any:
            if isinstance(parts[0], tuple):
                return tuple(map(join, *parts))
            if not all(_has_tokens(x, index.shape) for x, index in zip(parts, inputs, strict=True)):
                return None  # The final state, which only a cache would need.
            return _select(torch.cat([x.flatten(0, 1) for x in parts])[None], output_index)

        return join(*outputs)

    @cached_property
    def _boundaries(self) -> tuple[Tensor, Tensor]:
        """In the dtypes that causal-conv1d and flash-linear-attention ask for."""
        seq_idx = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        return self._on_device(seq_idx[None]), self._on_device(np.cumsum([0, *self.lengths]))

    @cached_property
    def _rows(self) -> _Rows:
        lengths, groups = np.array(self.lengths), group_by_length(self.lengths, None)
        starts, by_group = lengths.cumsum() - lengths, []
        row_starts, total = np.empty_like(starts), 0
        for group in groups:
            width = lengths[group[0]]
            # A row is padded on the right with its own last token, so it holds nothing of another document.
            by_group.append(starts[group, None] + np.minimum(np.arange(width), lengths[group, None] - 1))
            row_starts[group] = total + width * np.arange(len(group))
            total += width * len(group)
        inputs = [self._on_device(index) for index in by_group]
        outputs = self._on_device(np.arange(lengths.sum()) + np.repeat(row_starts - starts, lengths))
        if self._shared_prefixes is not None:
            expand_index, unique_index = self._shared_prefixes
            inputs, outputs = [expand_index[index] for index in inputs], outputs[unique_index]
        return _Rows(groups, inputs, outputs[None])

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


class RecurrentLayers:
    """It replaces the `forward` of each, and changes nothing outside `running`."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.layers = find_recurrent_layers(blocks)
        # The probe adds each class whose kernels keep documents apart, with what it calls the boundaries.
        self.cu_seqlens_names: dict[type, str] = {}
        self.documents: PackedDocuments | None = None
        self._may_use_boundaries = True
        for layer in self.layers:
            # Compiled, each new set of lengths would need a new graph. The rest of the block is still compiled.
            layer.forward = partial(torch.compiler.disable(self._run), type(layer), layer.forward)

    @contextmanager
    def running(self, documents: PackedDocuments | None, may_use_boundaries: bool) -> Iterator[None]:
        """`documents` is None for a pass that is not packed."""
        before = self.documents, self._may_use_boundaries
        self.documents, self._may_use_boundaries = documents, may_use_boundaries
        try:
            yield
        finally:
            self.documents, self._may_use_boundaries = before

    def _run(self, kind: type, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (documents := self.documents) is None or len(documents.lengths) == 1:
            return forward(*args, **kwargs)
        call = LayerCall(forward, args, kwargs, documents.shape)
        if self._may_use_boundaries and kind in self.cu_seqlens_names:
            return documents.with_boundaries(call, self.cu_seqlens_names[kind])
        return documents.as_rows(call)


def _has_tokens(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape


def _map_tokens(change: Callable[[Tensor], Tensor], value: Any, shape: tuple[int, ...]) -> Any:
    if type(value) is tuple:
        return tuple(_map_tokens(change, part, shape) for part in value)
    return change(value) if _has_tokens(value, shape) else value


def _select(x: Tensor, index: Tensor) -> Tensor:
    """From [1, s, ...] to [*index.shape, ...]."""
    return x.squeeze(0).index_select(0, index.flatten()).unflatten(0, index.shape)

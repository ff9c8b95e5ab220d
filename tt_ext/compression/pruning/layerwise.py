"""Runs a transformers model with one decoder layer in memory at a time, and its hidden states on disk."""

import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tt_ext.models.hf import architecture
from tt_ext.models.loading import place_buffers, set_tensor
from tt_ext.runtime.console import progress
from tt_ext.runtime.world import World


class TensorFile:
    """Tensors by key, in a file with no name, which even a kill does not leave behind."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._file, self._device, self._dtype = tempfile.TemporaryFile(dir=folder), device, dtype  # noqa: SIM115
        self._places: dict[Hashable, tuple[int, torch.Size]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        """A key that is set again must keep its shape."""
        offset, shape = self._places.setdefault(key, (self._file.seek(0, 2), tensor.shape))
        assert shape == tensor.shape
        self._file.seek(offset)
        self._file.write(_bytes_of(tensor.to(self._dtype).cpu().contiguous()))

    def __getitem__(self, key: Hashable) -> Tensor:
        offset, shape = self._places[key]
        tensor = torch.empty(shape, dtype=self._dtype, device="cpu")
        self._file.seek(offset)
        self._file.readinto(_bytes_of(tensor))
        return tensor.to(self._device).float()

    def close(self) -> None:
        self._file.close()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class _Reached(Exception):
    """Ends a forward pass at the layer whose arguments are wanted."""


class LayerwiseModel:
    """It computes in fp32, one document at a time. `read` gives a tensor of `module`, which is on the meta device."""

    def __init__(self, module: Any, read: Callable[[str], Tensor], device: torch.device) -> None:
        self.module, self.read, self.device = module.eval().requires_grad_(False), read, device
        if architecture.may_use_sdpa(module):
            module.set_attn_implementation("sdpa")
        place_buffers(module, device)
        blocks = architecture.find_blocks(module)
        self.blocks, self.block_names = list(blocks.values()), list(blocks)
        self._other_outputs: tuple[None, ...] | None = None  # if the layers return tuples

    def outer_weights(self) -> Any:
        """A context in which all but the layers is loaded. The model runs only inside it."""
        inner = tuple(f"{name}." for name in self.block_names)
        state = self.module.state_dict(keep_vars=True)
        return self._loaded({name: x for name, x in state.items() if not name.startswith(inner)})

    def layer_weights(self, index: int) -> Any:
        return self._loaded(
            self.blocks[index].state_dict(prefix=f"{self.block_names[index]}.", keep_vars=True)
        )

    @contextmanager
    def _loaded(self, state: dict[str, Tensor]) -> Iterator[None]:
        values: dict[int, Tensor] = {}  # A tied tensor is read once.
        try:
            for name, empty in state.items():
                if id(empty) not in values:
                    value = self.read(name)
                    values[id(empty)] = (
                        nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value
                    )
                set_tensor(self.module, name, values[id(empty)])
            yield
        finally:
            for name, empty in state.items():
                set_tensor(self.module, name, empty)

    def arguments(self, index: int, tokens: Tensor) -> tuple[Tensor, tuple[Any, ...], dict[str, Any]]:
        """The embeddings, and what else the model passes to that layer, such as its mask and its RoPE angles."""

        def forward(number: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            if number == index:
                raise _Reached(hidden, args, kwargs)
            return self.as_output(hidden)

        try:
            self._call(tokens, forward)
        except _Reached as reached:
            return reached.args
        raise RuntimeError(f"layer {index} is never called")

    def run_layer(self, index: int, tokens: Tensor, hidden: Tensor) -> Tensor:
        """Inside `layer_weights`."""
        _, args, kwargs = self.arguments(index, tokens)
        return self._hidden_of(self.blocks[index](hidden, *args, **kwargs))

    def logits(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """From the last layer's output at any positions, through the model's own norm, head and soft cap."""
        return self._call(tokens, lambda *_, **__: self.as_output(hidden))

    def whole_pass(self, tokens: Tensor, skipped: Iterable[int] = ()) -> Tensor:
        """The logits of the model's own forward pass, in which each layer is loaded when it is called."""
        forwards = [block.forward for block in self.blocks]

        def forward(number: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
            with self.layer_weights(number):
                output = forwards[number](hidden, *args, **kwargs)
            self._hidden_of(output)
            return self.as_output(hidden) if number in skipped else output

        return self._call(tokens, forward)

    def as_output(self, hidden: Tensor) -> Any:
        return hidden if self._other_outputs is None else (hidden, *self._other_outputs)

    def _hidden_of(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        self._other_outputs = (None,) * (len(output) - 1)
        return output[0]

    def _call(self, tokens: Tensor, forward: Callable[..., Any]) -> Tensor:
        """The model's forward pass, with `forward` in place of each layer's."""

        def replacement(number: int) -> Callable[..., Any]:
            return lambda hidden_states, *args, **kwargs: forward(number, hidden_states, *args, **kwargs)

        for number, block in enumerate(self.blocks):
            block.forward = replacement(number)  # type: ignore[method-assign]
        try:
            return self.module(input_ids=tokens[None].to(self.device), use_cache=False).logits[0]
        finally:
            for block in self.blocks:
                del block.forward


class Workspace:
    """Where the passes compute and store, and how they report their progress."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.device, self._watchdog = folder, world.device, world.watchdog
        self._bar: Any = None
        # A GPU would wait for the disk, and the models that it prunes are served in half precision anyway.
        self.states_dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32

    @contextmanager
    def phase(self, label: str, layers: int) -> Iterator[None]:
        bar = progress(label, total=layers, unit="layer", leave=False, delay=2)
        with bar as self._bar, self._watchdog.phase("pruning"):
            yield

    def on_layer(self) -> None:
        self._watchdog.progress("pruning")
        self._bar.update()

    def file(self, stack: ExitStack, dtype: torch.dtype | None = None) -> TensorFile:
        file = TensorFile(self.folder, self.device, dtype or self.states_dtype)
        stack.callback(file.close)
        return file


def embed(model: LayerwiseModel, documents: Sequence[Tensor], states: TensorFile) -> None:
    for number, tokens in enumerate(documents):
        states[number] = model.arguments(0, tokens)[0]


def run_layers(
    model: LayerwiseModel,
    layers: Iterable[int],
    documents: Sequence[Tensor],
    states: TensorFile,
    workspace: Workspace,
    watch: Callable[[int, Tensor, Tensor], None] = lambda *_: None,
) -> None:
    """Advances each document's states. `watch` gets the layer's number, its input and its output."""
    for index in layers:
        with model.layer_weights(index):
            for number, tokens in enumerate(documents):
                before = states[number]
                # A copy, since some layers add to their input in place.
                states[number] = after = model.run_layer(index, tokens, before.clone())
                watch(index, before, after)
        workspace.on_layer()

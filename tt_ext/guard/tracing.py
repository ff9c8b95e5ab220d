"""Finds the first module that makes a non-finite value, forward or backward. For bad steps only: it syncs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from tt_ext.data.batch import Batch
from tt_ext.guard.hooks import StepHook
from tt_ext.utils.tensors import is_finite


@dataclass(frozen=True)
class FirstBadModule:
    model: str  # student or teacher
    module: str
    direction: Literal["forward", "backward"]
    rank: int = 0
    # The documents with a non-finite value there, if others in the batch had none.
    documents: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "module": self.module,
            "direction": self.direction,
            "rank": self.rank,
            "documents": self.documents,
        }


def earliest(culprits: Iterable[FirstBadModule | None]) -> FirstBadModule | None:
    """Of the ranks' findings: a forward pass comes before any backward pass."""
    return min(
        filter(None, culprits),
        key=lambda first_bad_module: first_bad_module.direction == "backward",
        default=None,
    )


class Tracer(StepHook):
    batch: Batch
    rank: int
    first: FirstBadModule | None = None

    def before_batch(self, step: int, rank: int, batch: Batch) -> None:
        self.batch, self.rank = batch, rank

    @contextmanager
    def watching(self, models: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for model, root in models.items():
                for name, module in root.named_modules():
                    if isinstance(module, nn.Identity):
                        continue  # It would take the blame for its parent.
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, model, name)))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, model, name)))
            yield

    def _enter(self, model: str, name: str, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or not isinstance(args[0], Tensor):
            return args
        # No module's output was bad, so the fault lies in what the parent does between them.
        self._check(args[0], model, _parent(name), "forward")
        if not args[0].requires_grad:
            return args
        own = args[0].view_as(args[0])  # Its gradient is this module's share alone.
        own.register_hook(lambda gradient: self._check(gradient, model, name, "backward"))
        return tuple(own if argument is args[0] else argument for argument in args)

    def _leave(self, model: str, name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            self._check(output, model, name, "forward")
            if output.requires_grad:
                output = (
                    output.clone()
                )  # Nested modules return one tensor, and the outer must be asked first.
                output.register_hook(lambda gradient: self._check(gradient, model, _parent(name), "backward"))
        return output

    def _check(self, tensor: Tensor, model: str, module: str, direction: Any) -> None:
        if self.first is None and tensor.is_floating_point() and not is_finite(tensor.detach()):
            # The head is a function, not a module, when it is tied.
            name = module.replace("output.linear", "output") or "loss"
            self.first = FirstBadModule(model, name, direction, self.rank, self._documents(tensor))

    def _documents(self, tensor: Tensor) -> list[str]:
        batch = self.batch
        if tensor.shape[:2] != batch.tokens.shape or not batch.documents:
            return []
        places = (
            torch.isfinite(tensor[0])
            .flatten(1)
            .all(1)[batch.expand_index]
            .logical_not()
            .nonzero()[:, 0]
            .cpu()
            .numpy()
        )
        touched = np.unique(np.searchsorted(np.cumsum(batch.lengths), places, side="right"))
        return (
            [batch.documents[number].origin for number in touched]
            if len(touched) < len(batch.lengths)
            else []
        )


def _parent(name: str) -> str:
    parent = name.rpartition(".")[0]
    return "" if parent == "layers" else parent

"""Finds the first module that makes a non-finite value, forward or backward. For bad steps only: it syncs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from tt_ext.config.blocks import teacher_role
from tt_ext.data.batch import Batch
from tt_ext.guard.hooks import StepHook
from tt_ext.runtime.device import is_finite


@dataclass(frozen=True)
class FirstBadModule:
    model: str  # "student", "teacher" or "teacher NAME"
    module: str
    direction: Literal["forward", "backward"]
    rank: int = 0
    # The documents with a non-finite value there, if others in the batch had none.
    documents: list[str] = field(default_factory=list)

    @property
    def place(self) -> tuple[str, str, str]:
        return self.model, self.module, self.direction

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "module": self.module,
            "direction": self.direction,
            "rank": self.rank,
            "documents": self.documents,
        }


def earliest(by_rank: Iterable[FirstBadModule | None]) -> FirstBadModule | None:
    """Of the ranks' findings: a forward pass comes before any backward pass."""
    return min(
        filter(None, by_rank),
        key=lambda first_bad_module: first_bad_module.direction == "backward",
        default=None,
    )


class Tracer(StepHook):
    batch: Batch
    rank: int

    def __init__(self) -> None:
        self.first: FirstBadModule | None = None
        self._first_batch: Batch | None = None
        self._bad_documents: set[int] = set()

    def before_batch(self, step: int, rank: int, batch: Batch) -> None:
        self.batch, self.rank = batch, rank

    @contextmanager
    def watching(self, models: Mapping[str, nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for model, root in models.items():
                for name, module in root.named_modules():
                    if isinstance(module, nn.Identity):
                        continue  # It would take the blame for its parent.
                    hooks.enter_context(
                        module.register_forward_pre_hook(partial(self._enter, model, name), with_kwargs=True)
                    )
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, model, name)))
            yield

    def _enter(
        self, model: str, name: str, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        hidden = args[0] if args else kwargs.get("hidden_states")  # transformers often passes it by keyword.
        if not isinstance(hidden, Tensor):
            return None
        # No module's output was bad, so the fault lies in what the parent does between them.
        self._checker(model, _parent(name), "forward")(hidden)
        if not hidden.requires_grad:
            return None
        own = hidden.view_as(hidden)  # Its gradient is this module's share alone.
        own.register_hook(self._checker(model, name, "backward"))
        return (
            tuple(own if value is hidden else value for value in args),
            {key: own if value is hidden else value for key, value in kwargs.items()},
        )

    def _leave(self, model: str, name: str, _module: nn.Module, _args: Any, output: Any) -> Any:
        def watch(hidden: Tensor) -> Tensor:
            self._checker(model, name, "forward")(hidden)
            if hidden.requires_grad:
                # Nested modules may return the same tensor. With a copy, the outer one's hook runs first.
                hidden = hidden.clone()
                hidden.register_hook(self._checker(model, _parent(name), "backward"))
            return hidden

        return map_hidden_states(watch, output)

    def _checker(self, model: str, module: str, direction: Any) -> Callable[[Tensor | None], None]:
        rows = list(self.batch.running_rows)  # Copied now: it has changed by the time of the backward pass.
        # The head is a function, not a module, when it is tied.
        place = (model, module.replace("output.linear", "output") or "loss", direction)

        def check(tensor: Tensor | None) -> None:
            first, batch = self.first, self.batch
            # A model that runs its documents unpacked meets the same module again in the batch's other passes.
            is_other_pass = rows and batch is self._first_batch and first and first.place == place
            if (first and not is_other_pass) or tensor is None or not tensor.is_floating_point():
                return
            if not is_finite(tensor.detach()):
                self._first_batch = batch
                # A teacher that has its own view, or only some of the documents, runs another batch.
                views = {(doc.teacher_view is None, teacher_role(doc.teacher_id)) for doc in batch.documents}
                if model == "student" or views <= {(True, model)}:
                    self._bad_documents |= self._documents_in(tensor, rows)
                is_all = len(self._bad_documents) == len(batch.lengths)
                origins = [] if is_all else [batch.documents[n].origin for n in sorted(self._bad_documents)]
                self.first = FirstBadModule(*place, self.rank, origins)

        return check

    def _documents_in(self, tensor: Tensor, rows: list[int | None]) -> set[int]:
        """The batch's documents that have a non-finite value in it. Empty if its shape does not tell."""
        batch = self.batch
        if tensor.dim() < 3 or not batch.documents:
            return set()
        is_bad = ~tensor.isfinite().flatten(2).all(2)
        if rows and len(rows) == len(tensor):
            bad_rows = zip(rows, is_bad.any(1).tolist(), strict=True)
            return {number for number, bad in bad_rows if bad and number is not None}
        if not rows and is_bad.shape == batch.tokens.shape:
            by_document = is_bad[0, batch.expand_index].split(batch.lengths)
            return {number for number, bad in enumerate(by_document) if bad.any()}
        return set()


def map_hidden_states(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    """A module returns its hidden states alone, or as the first item of a tuple."""
    if type(output) in (tuple, list) and output and isinstance(output[0], Tensor):
        return type(output)([change(output[0]), *output[1:]])
    return change(output) if isinstance(output, Tensor) else output


def _parent(name: str) -> str:
    parent = name.rpartition(".")[0]
    return "" if parent == "layers" else parent

"""What the recipe knows of a teacher."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.errors import UserError
from tt_ext.losses.objective import TeacherOutput
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.runtime.execution_mode import ExecutionMode
from tt_ext.runtime.world import World


class TeacherUnavailable(UserError):
    """The teacher cannot give its outputs: its server stays down, or its cache is damaged. The student is intact."""


@dataclass(frozen=True)
class ModelProfile:
    """What the vocabulary check needs of a model, whether or not that model runs here."""

    label: str  # as the user named it
    folder: Path  # with its tokenizer files
    vocab_size: int  # the head's outputs, padding included
    num_params: int | None
    max_positions: int | None
    adapter_folder: Path | None = None  # if the model is a PEFT adapter

    @classmethod
    def of(cls, model: CausalLM) -> "ModelProfile":
        spec, weights = model.spec, model.weights
        adapter_folder = weights.adapter.folder if isinstance(weights, AdaptedWeights) else None
        sizes = spec.vocab_size, spec.num_params, spec.max_positions
        return cls(weights.name, weights.tokenizer_folder, *sizes, adapter_folder)

    def to_json(self) -> dict[str, Any]:
        return {"vocabulary": self.vocab_size, "size": self.num_params, "context": self.max_positions}

    @classmethod
    def from_json(cls, label: str, folder: Path, record: dict[str, Any]) -> "ModelProfile":
        return cls(label, folder, record["vocabulary"], record["size"], record["context"])


class Teacher(Protocol):
    """A new kind of teacher implements this, and is chosen in `teacher/build.py`."""

    profile: ModelProfile
    model: CausalLM | None  # None if no model runs in this process
    top_k_vocab_size: int | None  # the vocabulary that a `TopK` output covers, if it gives one
    lookahead: int  # how many steps after the current one the trainer should prefetch

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        """None if there is no teacher. Every rank calls it. `identify` says what `known` is."""

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """Raises `UserError` unless it has an output for every document."""

    def load(self, options: LoadOptions) -> None: ...

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        """Starts to fetch the outputs for this rank's documents, and does not block.

        `step` is a step's number, or any other name for the documents. A second call for it replaces them.
        """

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        """Blocks until the step's outputs are here. Raises `TeacherUnavailable`, also once `should_stop()`.

        It runs no collective, so it may raise on one rank alone, and `should_stop` must run none either.
        """

    def release(self, step: Hashable) -> None:
        """Frees the step's outputs. Until then, `output` can give them any number of times."""

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        """At the batch's supervised tokens, with no gradient. It fetches any document that was not prefetched."""


class NoPrefetch:
    """The prefetching methods of `Teacher`, for one that has nothing to fetch."""

    lookahead = 0

    def prefetch(self, step: Hashable, documents: Sequence[Document]) -> None:
        pass

    def wait(self, step: Hashable, should_stop: Callable[[], bool] = lambda: False) -> None:
        pass

    def release(self, step: Hashable) -> None:
        pass

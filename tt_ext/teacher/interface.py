"""What the recipe knows of a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.interface import Tokenizer
from tt_ext.losses.objective import TeacherOutput
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.utils.execution_mode import ExecutionMode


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

    def fingerprint(self) -> str | None:
        """Identifies its weights, if that can be known."""

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """Raises `UserError` unless it has an output for every document."""

    def load(self, options: LoadOptions) -> None: ...

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        """At the batch's supervised tokens, with no gradient."""

"""Where a teacher's outputs come from: a model in this process, a cache or a server."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.config.blocks import TeacherConfig
from tt_ext.data.batch import Batch
from tt_ext.data.corpus import Corpus
from tt_ext.data.samples import Document, Tokenizer
from tt_ext.errors import UserError
from tt_ext.generation.interface import Generator
from tt_ext.losses.objective import TeacherOutput
from tt_ext.models.adapters import AdaptedWeights
from tt_ext.models.flops import ModelFlops
from tt_ext.models.identity import ModelIdentity
from tt_ext.models.interface import CausalLM, LoadOptions
from tt_ext.models.weights import Weights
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
    def of(cls, model: CausalLM, weights: Weights | None = None) -> "ModelProfile":
        """`weights` are those of an adapter that shares the model."""
        spec, weights = model.spec, weights or model.weights
        adapter_folder = weights.adapter.folder if isinstance(weights, AdaptedWeights) else None
        sizes = spec.vocab_size, spec.num_params, spec.max_positions
        return cls(weights.name, weights.tokenizer_folder, *sizes, adapter_folder)

    def is_same_checkpoint(self, other: "ModelProfile") -> bool:
        return self.folder.resolve() == other.folder.resolve() and self.adapter_folder == other.adapter_folder

    def to_json(self) -> dict[str, Any]:
        return {"vocabulary": self.vocab_size, "size": self.num_params, "context": self.max_positions}

    @classmethod
    def from_json(cls, label: str, folder: Path, record: dict[str, Any]) -> "ModelProfile":
        return cls(label, folder, record["vocabulary"], record["size"], record["context"])


class TeacherBackend:
    """It gets documents as the teacher reads them. A new kind subclasses this, and is chosen in `build.py`."""

    config: TeacherConfig
    profile: ModelProfile
    hidden_size: int  # A cache knows it only once it is loaded.
    model: CausalLM | None = None  # whose layers run for it in this process
    flops: ModelFlops | None = None  # of those layers and their head
    num_top_tokens: int | None = None  # the k of a `TopK` output, if it gives one
    top_k_vocab_size: int | None = None  # the vocabulary that a `TopK` output covers, if it gives one
    lookahead = 0  # how many steps after the current one the trainer should prefetch
    is_collective = False  # If so, every rank must call `output` as often, even with no document.

    def identity(self, world: World, known: ModelIdentity | None = None) -> ModelIdentity | None:
        """None if there is no teacher. Every rank calls it. `identify` says what `known` is."""
        raise NotImplementedError

    def output(self, batch: Batch, mode: ExecutionMode) -> TeacherOutput:
        """At the batch's supervised tokens, with no gradient. It fetches any document that was not prefetched."""
        raise NotImplementedError

    def connect(
        self,
        world: World,
        num_real_tokens: int | None = None,
        needs_outputs: bool = True,
        caching: bool = False,
    ) -> None:
        """Checks that its servers, if it has any, run this teacher. Every rank calls it.

        Args:
            num_real_tokens: how many ids a top-k output may use.
            needs_outputs: False if the teacher will only generate.
            caching: whether a top-k output must have the k of `teacher_cache_top_k`.
        """

    def server_fingerprints(self) -> list[dict[str, Any]] | None:
        """What its servers run, to store beside their outputs. Compare two with `servers_difference`."""
        return None

    def check_data(self, tokenizer: Tokenizer, corpora: Sequence[Corpus]) -> None:
        """Raises `UserError` unless it has an output for every document."""

    def load(self, options: LoadOptions) -> None:
        """All but the weights of `model`, which `Teachers.load` reads once however many teachers share them."""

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

    def why_only_top_k(self) -> str | None:
        """With the way to the whole distribution. None if it gives that."""
        return None

    def why_no_answers(self) -> str | None:
        """With the way to get them. None if `generator` works."""
        return None

    def generator(self, world: World, mode: ExecutionMode, batch_size: int) -> Generator:
        """Samples the teacher's own answers, up to `batch_size` at once on this rank."""
        raise UserError(f"{self.profile.label} cannot answer prompts: {self.why_no_answers()}")

"""What the recipe knows of a teacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tt_ext.data.batch import Batch
from tt_ext.distributed.world import World
from tt_ext.losses.objective import HiddenStates
from tt_ext.models.torchtune.causal_lm import Model
from tt_ext.utils.execution_mode import ExecutionMode


@dataclass(frozen=True)
class ModelProfile:
    """What is known of a model before any weight loads."""

    label: str
    folder: Path  # with its tokenizer files
    vocabulary: int  # rows of its head
    size: int | None  # parameters
    context: int | None


def profile_of(model: Model) -> ModelProfile:
    weights = model.weights
    return ModelProfile(
        weights.label, weights.folder, model.vocabulary, model.size, model.decoder.max_seq_len
    )


class Teacher(Protocol):
    profile: ModelProfile
    model: Model | None  # None if no body runs

    def load(self, world: World) -> None: ...

    def readout(self, batch: Batch, mode: ExecutionMode) -> HiddenStates: ...

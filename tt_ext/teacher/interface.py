"""What the recipe knows of a teacher."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tt_ext.data.batch import Batch
from tt_ext.losses.objective import Readout
from tt_ext.models.model import Model
from tt_ext.runtime.route import Route
from tt_ext.runtime.world import World


@dataclass(frozen=True)
class Profile:
    """What is known of a model before any weight loads."""

    label: str
    folder: Path  # with its tokenizer files
    vocabulary: int  # rows of its head
    size: int | None  # parameters
    context: int | None


def profile_of(model: Model) -> Profile:
    weights = model.weights
    return Profile(weights.label, weights.folder, model.vocabulary, model.size, model.decoder.max_seq_len)


class Teacher(Protocol):
    profile: Profile
    model: Model | None  # None if no body runs

    def load(self, world: World) -> None: ...

    def readout(self, batch: Batch, route: Route) -> Readout: ...

"""What a pruning will try and what it will take, from the teacher's config alone."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tt_ext.compression.pruning.candidates import in_words
from tt_ext.compression.pruning.search import search_documents
from tt_ext.compression.pruning.shape import Original, Shape
from tt_ext.config.schema import PruneConfig
from tt_ext.models.export import copy_tokenizer
from tt_ext.models.weights import Weights
from tt_ext.runtime.files import copy_matching, write_text

_MOST_HELD_OUT = 32


@dataclass(frozen=True)
class Candidate:
    shape: Shape
    params: int


def num_held_out(documents: int) -> int:
    return min(_MOST_HELD_OUT, math.ceil(documents / 8))


@dataclass(frozen=True)
class PruningPlan:
    weights: Weights
    original: Original
    settings: PruneConfig
    shapes: list[Candidate]

    def describe(self) -> str:
        original, first = self.original, self.shapes[0]
        start = f"{original.label} goes from {in_words(original.params)} parameters to"
        if len(self.shapes) == 1:
            return f"{start} {in_words(first.params)}: {first.shape.changes_from(original.shape)}."
        largest = max(each.params for each in self.shapes)
        return f"{start} at most {in_words(largest)}, in the best of {len(self.shapes)} shapes."

    @property
    def memory_bytes(self) -> int:
        """On the device, in fp32: two models' embeddings and heads, three layers, and the fit of one projection."""
        original = self.original
        outer = sum(map(math.prod, original.outer_tensors.values()))
        fit = 4 * (original.shape.intermediate_size or 0) ** 2
        return 4 * (3 * outer + 3 * max(original.layer_params) + fit)

    @property
    def flops(self) -> float:
        """At most, since each document counts as `max_length` tokens."""
        held_out = num_held_out(self.settings.samples)
        fitted, trials = self.settings.samples - held_out, len(self.shapes) * (len(self.shapes) > 1)
        # Narrowing runs each layer three times, and its Gram matrices cost about as much as a fourth.
        narrowed = (
            self.settings.samples + trials * search_documents(fitted) if self.original.has_widths else 0
        )
        documents = fitted + (3 + trials) * held_out + 4 * narrowed
        return 2 * sum(self.original.layer_params) * documents * self.settings.max_length

    @property
    def scratch_bytes(self) -> int:
        """At most, on a GPU: three copies of the documents' hidden states. The CPU takes twice as much."""
        hidden = getattr(self.original.text, "hidden_size", 0)
        return 3 * 2 * hidden * self.settings.samples * self.settings.max_length

    def write_stand_in(self, folder: Path, shape: Candidate | None = None) -> None:
        """The pruned model's config and tokenizer, with no weights, so that what follows can be checked first."""
        chosen = (shape or self.shapes[0]).shape
        folder.mkdir(parents=True, exist_ok=True)
        self.write_all_but_weights(
            folder, self.original.pruned_fields(chosen, range(chosen.num_hidden_layers))
        )

    def write_all_but_weights(self, folder: Path, config: dict[str, Any]) -> None:
        copy_tokenizer(self.weights.folder, folder)
        copy_matching(self.weights.folder, ("generation_config.json", "*processor_config.json"), folder)
        write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")  # Mamba's may hold Infinity.
